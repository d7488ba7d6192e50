//! Muster's line in `/etc/hosts`. No I/O.

/// Ends the one line of `/etc/hosts` that is Muster's.
const MARK: &str = "# set by Muster";

/// `/etc/hosts` with a line for these names unless it has one, or with no line of Muster's if there are none.
pub(crate) fn hosts_with(hosts: &[u8], names: &[String]) -> Vec<u8> {
    let is_ours = |line: &[u8]| line.trim_ascii_end().ends_with(MARK.as_bytes());
    let mut lines: Vec<_> = hosts.split_inclusive(|byte| *byte == b'\n').filter(|line| !is_ours(line)).collect();
    let fields = |line: &[u8]| -> Vec<String> {
        let line = String::from_utf8_lossy(line).to_ascii_lowercase();
        let fields = line.split('#').next().unwrap_or_default().split_whitespace();
        // The resolver skips a line that begins with no address.
        let address = fields.clone().next().and_then(|first| first.parse::<std::net::IpAddr>().ok());
        fields.filter(|_| address.is_some()).map(str::to_owned).collect()
    };
    if names.is_empty() || lines.iter().any(|line| names.iter().all(|name| fields(line).contains(name))) {
        return lines.concat();
    }
    // The first line that matches wins. Where one has a name already, its address is the one that programs rely on.
    let rival = (lines.iter().position(|line| fields(line).iter().skip(1).any(|field| names.contains(field))))
        .or_else(|| lines.iter().position(|line| fields(line).first().is_some_and(|address| address == "127.0.1.1")));
    let address = rival.and_then(|at| fields(lines[at]).into_iter().next()).unwrap_or_else(|| "127.0.1.1".to_owned());
    let ours = format!("{address}\t{} {MARK}\n", names.join(" "));
    if rival.is_none()
        && hosts.split_inclusive(|byte| *byte == b'\n').filter(|line| is_ours(line)).eq([ours.as_bytes()])
    {
        // Lines that others added below it are no reason to move it.
        return hosts.to_vec();
    }
    let whole_lines = lines.iter().take_while(|line| line.ends_with(b"\n")).count();
    lines.insert(rival.unwrap_or(whole_lines), ours.as_bytes());
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(hosts: &str) -> String {
        let names = ["lb-1.example.net".to_owned(), "lb-1".to_owned()];
        let once = hosts_with(hosts.as_bytes(), &names);
        assert_eq!(hosts_with(&once, &names), once, "a second pass changed it");
        String::from_utf8(once).unwrap()
    }

    #[test]
    fn one_line_is_added_to_hosts_and_taking_it_out_gives_the_same_bytes() {
        let ours = "127.0.1.1\tlb-1.example.net lb-1 # set by Muster\n";
        for (before, after) in [
            ("", ""),
            ("127.0.0.1 localhost\n# lb-1 lb-1.example.net\n", ""),
            ("127.0.0.1 localhost\r\n", "127.0.1.1  debian\n::1 localhost\n"),
            ("127.0.0.1 localhost\n", "192.0.2.9 no-newline"),
        ] {
            let hosts = format!("{before}{after}");
            assert_eq!(named(&hosts), format!("{before}{ours}{after}"));
            assert_eq!(hosts_with(named(&hosts).as_bytes(), &[]), hosts.as_bytes());
        }
    }

    #[test]
    fn a_name_keeps_the_address_that_hosts_gives_it() {
        let complete = "192.0.2.1 lb-1.example.net LB-1\n";
        assert_eq!(named(complete), complete);
        assert!(named("lb-1 lb-1.example.net\n").contains("127.0.1.1\tlb-1.example.net lb-1"));
        assert_eq!(named("192.0.2.1 lb-1\n"), "192.0.2.1\tlb-1.example.net lb-1 # set by Muster\n192.0.2.1 lb-1\n");
    }

    #[test]
    fn a_line_that_someone_appends_to_hosts_is_not_drift() {
        let hosts = named("127.0.0.1 localhost\n") + "192.0.2.7 db\n";
        assert_eq!(named(&hosts), hosts);
    }
}
