//! The systemd unit of a bundle.

const GPU: &str = "\
SupplementaryGroups=video render
# CUDA would load nvidia-uvm through this setuid helper, which the service itself may not run.
ExecStartPre=-+/usr/bin/nvidia-modprobe -u -c 0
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
#   sudo cp eitri.service /etc/systemd/system/
#   sudo systemctl enable --now eitri
#   systemctl status eitri
# It serves on 127.0.0.1:8080. To change that, write /etc/default/eitri, with mode 600:
#   EITRI_FLAGS=--host 0.0.0.0 --context 32768
#   EITRI_API_KEY=KEY

[Unit]
Description=Eitri, serving {name}
After=network.target
RequiresMountsFor=/opt/eitri
# After five starts in half an hour it stays stopped, until `systemctl reset-failed eitri`.
StartLimitIntervalSec=30min
StartLimitBurst=5

[Service]
EnvironmentFile=-/etc/default/eitri
ExecStart=/opt/eitri/eitri-runner serve "/opt/eitri/{argument}" $EITRI_FLAGS
Restart=on-failure
RestartSec=5
# This is the status of a flag that cannot be parsed, which no restart mends.
RestartPreventExitStatus=2
# On a stop, it first answers the requests that it has taken.
TimeoutStopSec=15min
DynamicUser=yes
# It may write in /var/cache/eitri, as for --cache-dir /var/cache/eitri/kv.
CacheDirectory=eitri
{gpu}
[Install]
WantedBy=multi-user.target
"#
    )
}
