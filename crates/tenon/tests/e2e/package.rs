//! The image that `hack/package` builds. `hack/real-node` runs it.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::tools::{outcome, root};

/// Like Tenon it needs libc, but it is small enough to pack at once.
const PROGRAM: &str = "#include <stdio.h>\nint main(void) { return puts(\"tenon 1.2.3\") < 0; }\n";

fn shell(dir: &Path, script: &str) -> String {
    outcome(Command::new("sh").args(["-ec", &format!("cd \"$0\"; {script}")]).arg(dir)).unwrap()
}

fn package(dir: &Path, umask: &str) -> PathBuf {
    let mut command = Command::new("sh");
    command
        .args(["-c", "umask \"$0\" && exec \"$@\"", umask])
        .arg(root().join("hack/package"))
        .arg("--image");
    outcome(command.arg(dir.join(umask)).env("TENON", dir.join("program"))).unwrap().trim_end().into()
}

#[test]
fn the_image_is_a_reproducible_oci_archive_whose_program_runs_from_its_own_files() {
    let temporary = TempDir::with_prefix("tenon package ").unwrap();
    let dir = temporary.path();
    fs::write(dir.join("program.c"), PROGRAM).unwrap();
    shell(dir, "cc -o program program.c");
    let archive = package(dir, "022");
    shell(dir, "touch -d 2001-01-01 program");
    assert!(fs::read(&archive).unwrap() == fs::read(package(dir, "077")).unwrap(), "the builds differ");
    shell(dir, "(cd 022 && sha256sum --check *.sha256); tar -xf 022/*.oci.tar");

    let parse = |path: &str| serde_json::from_slice::<Value>(&fs::read(dir.join(path)).unwrap()).unwrap();
    let digest = |command: &str| format!("sha256:{}", &shell(dir, &format!("{command} | sha256sum"))[..64]);
    let blob = |descriptor: &Value, kind: &str| {
        let path = format!("blobs/{}", descriptor["digest"].as_str().unwrap().replace(':', "/"));
        assert_eq!(descriptor["mediaType"], format!("application/vnd.oci.image.{kind}"));
        assert_eq!(descriptor["digest"], digest(&format!("cat {path}")));
        assert_eq!(descriptor["size"], fs::metadata(dir.join(&path)).unwrap().len());
        path
    };
    assert_eq!(parse("oci-layout"), json!({"imageLayoutVersion": "1.0.0"}));
    let entry = &parse("index.json")["manifests"][0];
    assert_eq!(entry["annotations"]["io.containerd.image.name"], "localhost/tenon:1.2.3");
    let manifest = parse(&blob(entry, "manifest.v1+json"));
    let config = parse(&blob(&manifest["config"], "config.v1+json"));
    assert_eq!(config["config"], json!({"User": "65532:65532", "Entrypoint": ["/tenon"], "Cmd": ["run"]}));
    let layer = blob(&manifest["layers"][0], "layer.v1.tar+gzip");
    assert_eq!(config["rootfs"]["diff_ids"], json!([digest(&format!("gzip -dc {layer}"))]));

    let listing = shell(dir, &format!("mkdir root; tar -C root -xvvzf {layer}"));
    let is_shared =
        |line: &str| ["drwxr-xr-x 0/0", "-rwxr-xr-x 0/0", "-rw-r--r-- 0/0"].contains(&&line[..14]);
    assert!(listing.lines().all(is_shared), "{listing}");
    shell(dir, "grep -q 'BEGIN CERTIFICATE' root/etc/ssl/certs/ca-certificates.crt");
    let loader = r#"$(find root -name 'ld-*') --library-path "$(dirname "$(find root -name libc.so.6)")""#;
    assert_eq!(shell(dir, &format!("{loader} root/tenon")), "tenon 1.2.3\n");
    assert!(shell(dir, &format!("{loader} --list root/tenon")).contains("libc.so.6 => root/"));
}
