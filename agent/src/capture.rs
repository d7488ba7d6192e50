//! Runs a program without blocking, and keeps its two outputs apart. Nothing of its process group outlives the call.

use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use muster_shared::desired::Command;
use muster_shared::task::TaskResult;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::time::timeout;

use crate::host::process::Process;
use crate::host::warden::Warden;
use crate::layout::Layout;

/// A descendant that has left the group may hold the pipes open for good.
const DRAIN: Duration = Duration::from_millis(200);

/// How many bytes of each output, and from which end.
#[derive(Clone, Copy)]
pub enum Keep {
    First(usize),
    Last(usize),
}

pub async fn run(Command { program, arguments }: &Command, layout: &Layout, limit: Duration, keep: Keep) -> TaskResult {
    let mut command =
        tokio::process::Command::from(Process::new(program, arguments, limit).in_root(layout).into_command());
    let mut child = match command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn() {
        Ok(child) => child,
        Err(error) => return TaskResult::failed(format!("cannot run {program}: {error}")),
    };
    let warden = child.id().map(Warden::over);
    let (mut stdout, mut stderr) = Default::default();
    let ended = {
        let (out, err) = (child.stdout.take(), child.stderr.take());
        let mut reading = std::pin::pin!(async {
            tokio::join!(collect(out, &mut stdout, keep), collect(err, &mut stderr, keep));
        });
        let mut waiting = std::pin::pin!(timeout(limit, child.wait()));
        tokio::select! {
            () = &mut reading => waiting.await,
            ended = &mut waiting => {
                drop(warden);
                let _ = timeout(DRAIN, reading).await;
                ended
            }
        }
    };
    let (exit_code, failure) = match ended {
        Ok(Ok(status)) => (status.code(), status.signal().map(|signal| format!("killed by signal {signal}"))),
        Ok(Err(error)) => (None, Some(error.to_string())),
        Err(_) => (None, Some(format!("did not finish within {}", humantime::format_duration(limit)))),
    };
    TaskResult { exit_code, failure, truncated: stdout.1 || stderr.1, stdout: stdout.0, stderr: stderr.0 }
}

/// Reads on past the limit, so that the program is never held up.
async fn collect(pipe: Option<impl AsyncRead + Unpin>, (kept, is_cut): &mut (Vec<u8>, bool), keep: Keep) {
    let Some(mut pipe) = pipe else { return };
    let mut chunk = vec![0; 32 << 10];
    while let Ok(count @ 1..) = pipe.read(&mut chunk).await {
        kept.extend(&chunk[..count]);
        let (Keep::First(most) | Keep::Last(most)) = keep;
        *is_cut |= kept.len() > most;
        match keep {
            Keep::First(_) => kept.truncate(most),
            Keep::Last(_) => drop(kept.drain(..kept.len().saturating_sub(most))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn shell(script: &str, limit: Duration, keep: Keep) -> TaskResult {
        let command = Command { program: "sh".into(), arguments: vec!["-c".into(), script.into()] };
        run(&command, &Layout::new(Some(std::env::temp_dir())), limit, keep).await
    }

    #[tokio::test]
    async fn either_end_of_a_long_output_is_kept_and_the_program_runs_to_its_end() {
        for (keep, kept) in [(Keep::First(6), "1\n2\n3\n"), (Keep::Last(6), "99999\n")] {
            let result = shell("seq 99999; echo no >&2; exit 3", Duration::MAX, keep).await;
            let (stdout, stderr) = (kept.into(), "no\n".into());
            assert_eq!(result, TaskResult { exit_code: Some(3), failure: None, stdout, stderr, truncated: true });
        }
    }

    #[tokio::test]
    async fn what_a_program_leaves_running_is_killed_and_not_waited_for() {
        let result = shell("sleep 600 & printf $!", Duration::MAX, Keep::First(99)).await;
        let line = format!("/proc/{}/cmdline", String::from_utf8(result.stdout).unwrap().parse::<u32>().unwrap());
        let gone = async {
            while std::fs::read(&line).is_ok_and(|line| !line.is_empty()) {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        timeout(Duration::from_secs(60), gone).await.expect("sleep survived");
    }
}
