//! The quantizer and `eval`.

use std::fs;
use std::path::Path;
use std::process::Command;

use eitri_ir::STEP;
use eitri_ir::number::{Nvfp4, TensorScale, e2m1};
use eitri_tests::binaries::{NO_SELF_CALIBRATION, compile_with, eitri, succeed};
use eitri_tests::compare::mean_divergence;
use eitri_tests::fixtures::{self, Case};
use eitri_tests::random::{rows, seeded};
use eitri_tests::runners::{Compiled, Runner};
use serde_json::{Value, json};
use tempfile::TempDir;

pub fn eval(artifact: &Path, folder: &TempDir) -> Value {
    eval_against(&fixtures::path("tiny-hybrid"), artifact, folder)
}

pub fn eval_against(model: &Path, artifact: &Path, folder: &TempDir) -> Value {
    fs::write(folder.path().join("text.txt"), Case::named("long_agent").text).unwrap();
    let mut command = eitri();
    command.env("XDG_CACHE_HOME", folder.path()).current_dir(folder).arg("eval").arg(model).arg(artifact);
    succeed(command.args(["--text", "text.txt", "--json"])).0.parse().unwrap()
}

#[test]
fn searched_scales_beat_fitted_ones_in_every_block() {
    let values = rows(&mut seeded(1), 1, 1 << 14).remove(0);
    let scale = TensorScale::Multiplier(0.003);
    let [searched, fitted] =
        [Nvfp4::search(&values, scale), Nvfp4::encode(&values, scale)].map(|quantized| {
            let squares: Vec<f32> =
                quantized.decode(0..values.len()).iter().zip(&values).map(|(a, b)| (a - b).powi(2)).collect();
            squares.chunks(16).map(|block| block.iter().sum()).collect::<Vec<f32>>()
        });
    assert!(searched.iter().zip(&fitted).all(|(searched, fitted)| *searched <= fitted * 1.001));
    assert!(searched.iter().sum::<f32>() < 0.85 * fitted.iter().sum::<f32>());
    assert!(
        (0..64)
            .map(|eighths| eighths as f32 / 8.0)
            .all(|x| e2m1::round_magnitude(x) == e2m1::decode(e2m1::encode(x)))
    );
}

#[test]
fn eval_scores_the_second_half_of_each_window() {
    let folder = TempDir::new().unwrap();
    let model = fixtures::path("tiny-hybrid");
    let ids = Case::named("long_agent").ids;
    let artifacts = ["--weights bf16", "--head nvfp4"].map(|flags| compile_with(&model, flags).0);
    let [expected, actual] = artifacts.each_ref().map(|artifact| {
        let window = |tokens| {
            Compiled::load(artifact, STEP, 2).prefill(tokens, &[64], &(256..511).collect::<Vec<_>>()).1
        };
        ids.chunks_exact(512).flat_map(window).collect::<Vec<_>>()
    });
    let next = ids.chunks_exact(512).flat_map(|window| &window[257..]);
    let loss: f32 = actual
        .iter()
        .zip(next)
        .map(|(row, &id)| row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[id as usize])
        .sum();
    let [exact, report] = artifacts.each_ref().map(|artifact| eval(artifact, &folder));
    assert_eq!((&exact["kl"], &exact["top1"], &report["tokens"]), (&json!(0.0), &json!(1.0), &json!(510)));
    for (key, expected) in
        [("kl", mean_divergence(&expected, &actual)), ("perplexity", f64::from(loss / 510.0).exp())]
    {
        assert!((report[key].as_f64().unwrap() / expected - 1.0).abs() < 1e-3, "{report}");
    }
    // A tenth of the parameters are the embedding's, in bf16.
    assert!(
        (16.0..16.6).contains(&exact["bits_per_weight"].as_f64().unwrap())
            && (5.7..6.0).contains(&report["bits_per_weight"].as_f64().unwrap()),
        "{exact} {report}"
    );
}

#[test]
fn a_resaved_config_gives_the_same_artifact_and_a_full_disk_leaves_the_old_one() {
    let folder = fixtures::copy_of("tiny-hybrid-mixed");
    let path = compile_with(folder.path(), "").0;
    let before = fs::read(&path).unwrap();
    for file in ["config.json", "generation_config.json", "hf_quant_config.json", "tokenizer_config.json"]
        .map(|file| folder.path().join(file))
    {
        fs::write(
            &file,
            format!("\u{feff}\n{}\n\n", fs::read_to_string(&file).unwrap()).replace('\n', "\r\n"),
        )
        .unwrap();
    }
    assert!(fs::read(compile_with(folder.path(), "").0).unwrap() == before);

    // A limit on file size fails writes as a full disk does, or kills the process in the middle of one.
    for (trap, is_killed) in [("trap '' XFSZ;", false), ("", true)] {
        let mut shell = Command::new("sh");
        shell
            .envs(NO_SELF_CALIBRATION)
            .args(["-c", &format!("{trap} ulimit -c 0; ulimit -f 2000; exec \"$@\""), "sh"])
            .arg(eitri().get_program());
        let output =
            shell.arg("compile").arg(folder.path()).args(["--kv", "16", "-o"]).arg(&path).output().unwrap();
        assert_eq!(
            (output.status.code(), String::from_utf8_lossy(&output.stderr).contains("cannot write")),
            ((!is_killed).then_some(1), !is_killed)
        );
        assert!(fs::read(&path).unwrap() == before);
    }
}
