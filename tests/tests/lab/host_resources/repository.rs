//! An apt repository on the control network.

use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::thread;

use muster_tests::lab::{CONTROL, Lab};
use tempfile::TempDir;

const PORT: u16 = 8088;

pub struct Repository<'a> {
    lab: &'a Lab,
    directory: TempDir,
}

impl<'a> Repository<'a> {
    pub fn serve(lab: &'a Lab) -> Self {
        let (directory, listener) =
            (TempDir::new().unwrap(), lab.inside(|| TcpListener::bind((CONTROL, PORT)).unwrap()));
        let root = directory.path().to_owned();
        thread::spawn(move || {
            for stream in listener.incoming().flatten().take_while(|_| root.exists()) {
                let _ = answer(&stream, &root);
            }
        });
        Self { lab, directory }
    }

    /// The line for sources.list.
    pub fn source(&self) -> String {
        format!("deb [trusted=yes] http://{CONTROL}:{PORT}/ ./")
    }

    /// `fields` are further lines of its control file. A file that begins with `#!` is executable, and
    /// `DEBIAN/postinst` and the like are files too.
    pub fn add(&self, name: &str, version: &str, fields: &str, files: &[(&str, &str)]) {
        let tree = TempDir::new().unwrap();
        let control = format!(
            "Package: {name}\nVersion: {version}\nArchitecture: all\nMaintainer: lab\nDescription: test\n{fields}\n"
        );
        for (path, content) in files.iter().chain([&("DEBIAN/control", &*control)]) {
            let path = tree.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        }
        let (tree, directory, deb) =
            (tree.path().display(), self.directory.path().display(), format!("{name}_{version}.deb"));
        self.lab.sh(&format!(
            "chmod -R a+rX {tree}; grep -rlZ '^#!' {tree} | xargs -0r chmod 755
             cd {directory}; dpkg-deb -Znone --build {tree} {deb}
             {{ dpkg-deb --field {deb} | grep .; echo Filename: {deb}; stat -c 'Size: %s' {deb}
                echo SHA256: $(sha256sum <{deb} | cut -c-64); echo; }} >>Packages"
        ));
    }
}

impl Drop for Repository<'_> {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.directory);
        // Wakes the server, which then ends.
        let _ = self.lab.inside(|| TcpStream::connect((CONTROL, PORT)));
    }
}

fn answer(mut stream: &TcpStream, root: &Path) -> std::io::Result<()> {
    let request: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let name = request.first().and_then(|line| line.split(' ').nth(1)?.rsplit('/').next()).unwrap_or_default();
    let (status, body) = fs::read(root.join(name)).map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    write!(stream, "HTTP/1.0 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(&body)
}
