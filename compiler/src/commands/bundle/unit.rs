//! The systemd unit of a bundle.

const GPU: &str = "\
SupplementaryGroups=video render
# Where the driver keeps the kernels that it compiles.
Environment=CUDA_CACHE_PATH=%C/eitri
";

pub fn text(artifact: &str, uses_gpu: bool) -> String {
    let name = artifact.replace('%', "%%");
    let argument = name.replace('$', "$$").replace('"', "\\\"");
    let gpu = if uses_gpu { GPU } else { "" };
    format!(
        r#"# To install, copy this folder to /opt/eitri, and there run:
#   sha256sum --check SHA256SUMS
#   sudo systemctl enable --now /opt/eitri/eitri.service
# It serves on 127.0.0.1:8080. To change that, write /etc/default/eitri:
#   EITRI_FLAGS=--host 0.0.0.0 --context 32768
#   EITRI_API_KEY=KEY

[Unit]
Description=Eitri, serving {name}
After=network.target

[Service]
EnvironmentFile=-/etc/default/eitri
ExecStart=/opt/eitri/eitri-runner serve "/opt/eitri/{argument}" $EITRI_FLAGS
Restart=on-failure
RestartSec=5
DynamicUser=yes
# It may write in /var/cache/eitri, as for --cache-dir /var/cache/eitri/kv.
CacheDirectory=eitri
{gpu}
[Install]
WantedBy=multi-user.target
"#
    )
}
