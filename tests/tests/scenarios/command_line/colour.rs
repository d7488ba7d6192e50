//! Colours and bars go only to a terminal that wants them.

use muster_tests::{Agent, Coordinator, Ran, run};

use super::on_terminal;

const FLEET: &str = "name = 'prod'\n[pools.edge]\n";

#[test]
fn colours_and_bars_keep_off_pipes_and_dumb_terminals_and_no_color_is_obeyed() {
    let coordinator = Coordinator::start();
    coordinator.apply(FLEET);
    Agent::join(&coordinator, "edge", "edge-1").stop();
    coordinator.write("next.toml", format!("{FLEET}[[files]]\npath = '/a'\ncontent = 'a'"));
    coordinator.write("wrong.toml", "nmae = 'prod'");
    let shown = |line: &str, settings: &[(&str, &str)]| -> Ran {
        let mut terminal = on_terminal(line);
        terminal.current_dir(coordinator.fleet_dir()).env("MUSTER_STATE_DIR", coordinator.state_dir());
        terminal.env("M", coordinator.build().coordinator()).env("A", coordinator.build().agent());
        run(terminal.envs(settings.iter().copied()))
    };

    shown("$M plan next.toml", &[]).says("\x1b[32m+ ");
    shown("$M plan next.toml", &[("NO_COLOR", "")]).says("\x1b[32m+ ");
    let everything = "$M plan next.toml; $M check wrong.toml; $M --help; $M nonesuch; $A --help; $A nonesuch; \
        $M doctor; $M serve";
    for (line, settings) in
        [(everything, &[("NO_COLOR", "1")][..]), (everything, &[("TERM", "dumb")]), ("$M plan next.toml | cat", &[])]
    {
        let plain = shown(line, settings);
        assert!(!plain.says("+ ").stdout.contains('\x1b'), "{plain}");
    }

    // The node is away, so these wait until their time is up.
    let wait = |seconds: u8| format!("$M apply --yes --wait all --timeout {seconds}s");
    let bar = shown(&wait(1), &[("NO_COLOR", "1")]);
    assert!(!bar.says("] 0/1").stdout.contains("\x1b[3"), "{bar}");
    for plain in [shown(&wait(1), &[("TERM", "dumb")]), shown(&format!("{} 2>&1 | cat", wait(1)), &[])] {
        assert!(!plain.says("is not done after").stdout.contains('\x1b') && !plain.stdout.contains("0/1"), "{plain}");
    }
}
