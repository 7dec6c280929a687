//! The deferred head, and what else decides which tokens are drafted.

use eitri_device::{Device, Sequence};
use eitri_engine::draft::chooser::Chooser;
use eitri_engine::draft::tree::{Limits, Tree};
use eitri_engine::draft::{Backlog, DraftMode, DraftOptions, Drafter, Round};
use eitri_ir::artifact::Artifact;
use eitri_ir::interp::Rows;
use eitri_ir::step::{Output, Step};
use eitri_ir::{DRAFT, STEP};
use eitri_tests::binaries::{assert_refused, runner};
use eitri_tests::drafting;
use eitri_tests::engines::Served;
use eitri_tests::fixtures::{self, Case, DEFAULT, Golden, SIXTEEN, W4A4};
use eitri_tests::runners::{CAPACITY, CHUNK, Compiled, HIDDEN, LOGITS, Runner};

fn rank_of(token: u32, logits: &[f32]) -> usize {
    logits.iter().filter(|&&other| other > logits[token as usize]).count()
}

#[test]
fn listed_tokens_have_the_whole_heads_logits() {
    for precision in [DEFAULT, W4A4, SIXTEEN] {
        drafting::listed_tokens_have_the_whole_heads_logits(&fixtures::tiny_hybrid(fixtures::options(
            precision,
        )));
    }
}

#[test]
fn a_step_that_wants_nothing_writes_the_same_keys_and_values() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    drafting::a_step_that_wants_nothing_writes_the_same_keys_and_values(&artifact);
}

#[test]
fn a_chunk_that_needs_only_its_states_gives_the_next_one_the_same_logits() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    let tokens: Vec<u32> = (5..150).collect();
    let [whole, cut] = [true, false].map(|wants_logits| {
        let mut runner = Compiled::load(&artifact, STEP, 1);
        runner.program.want(&[Output::Logits]);
        let first = Step::chain(0, &tokens[..100], wants_logits);
        runner.step(&first, &[]);
        runner.commit(&first, 99);
        runner.step(&Step::chain(100, &tokens[100..], true), &[]).swap_remove(LOGITS)
    });
    assert_eq!(whole.len(), 1);
    assert_eq!(cut, whole);
}

/// The drafter is not told the prompt, so its shortlist lacks half of the vocabulary.
#[test]
fn every_draft_is_among_the_whole_heads_best_for_its_parent() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    let device = Device::open(Artifact::open(&artifact).unwrap(), None).unwrap();
    let manifest = &device.artifact.manifest;
    let options = DraftOptions { mode: Some(DraftMode::Mtp), nodes: Some(40), ..DraftOptions::default() };
    let text = Case::named("unicode_tools").ids;
    let all_hidden = Compiled::load(&artifact, STEP, 1).prefill(&text[..200], &[CHUNK], &[]).0;
    let mut unlisted = 0;
    for len in (20..200).step_by(13) {
        let (tokens, hidden) = (&text[..len], &all_hidden[..len - 1]);
        let mut reference = Compiled::load(&artifact, DRAFT, 1);
        let mut drafter = Drafter::new(&device, CAPACITY, options.strategy(manifest).unwrap()).unwrap();
        let round = Round {
            sequence: Sequence::new(&reference.pages, 0),
            tokens,
            room: 100,
            wanted: 100,
            stop_tokens: &[],
            backlog: &mut Backlog::after(1, hidden.concat()),
        };
        let mut steps = [Step::default()];
        drafter.propose(&mut [round], &mut steps).unwrap();
        let [tree] = steps;

        // The layer takes the path to each draft as a chain, on its own hidden vectors.
        let at_root = reference.step(&Step::chain(0, &tokens[1..], true), &[hidden.to_vec()]);
        for (row, draft) in tree.rows.iter().enumerate().skip(1) {
            let mut results: Vec<Rows> = at_root.clone();
            let path: Vec<usize> = tree.lineage(row).skip(1).collect();
            for (committed, &ancestor) in (len - 1..).zip(path.iter().rev().skip(1)) {
                let input = vec![results[HIDDEN].pop().unwrap()];
                results =
                    reference.step(&Step::chain(committed, &[tree.rows[ancestor].token], true), &[input]);
            }
            let ranks = reference.program.width(Output::Top) / 2;
            assert!(rank_of(draft.token, &results[LOGITS][0]) < ranks, "row {row} after {len} tokens");
            unlisted += usize::from(draft.token as usize >= manifest.shortlist.as_ref().unwrap().places);
        }
    }
    assert!(unlisted > 20, "only {unlisted} drafts came from the check");
}

#[test]
fn a_stop_token_gets_no_row_and_no_children() {
    let mut chooser = Chooser::new(true);
    chooser.add_prompt(&[1, 2, 3, 4, 5, 6, 7]);
    let mut drafts = |stop_tokens: &[u32]| {
        let mut tree = Tree::default();
        tree.reset(&[9, 1, 2, 3], stop_tokens, Limits { nodes: 16, depth: 24, branches: 8 });
        chooser.choose(std::slice::from_mut(&mut tree), 0.0, 0.0);
        tree.chosen[1..].iter().map(|&node| tree.nodes[node].token).collect::<Vec<_>>()
    };
    assert_eq!([drafts(&[]), drafts(&[8, 6])], [vec![4, 5, 6, 7], vec![4, 5]]);
}

#[test]
fn a_head_that_cannot_be_deferred_is_refused() {
    let artifact = fixtures::tiny_hybrid(fixtures::options(DEFAULT));
    for (artifact, flags, phrase) in [
        (&*artifact, "--draft-steps 3 --draft-head deferred", "fixed shape"),
        (&fixtures::path("formats/v1.eitri"), "--draft-head deferred", "compile it again"),
        (&artifact, "--draft-head half", "deferred, full"),
    ] {
        assert_refused(
            runner().arg("run").arg(artifact).args(["-p", "Hello"]).args(flags.split(' ')),
            &[phrase],
        );
    }
}

/// The goldens have transformers' logits for the MTP layer's first two guesses after some tokens.
#[test]
fn a_survey_of_the_head_agrees_with_the_goldens() {
    let mut served = Served::load(&fixtures::tiny_hybrid(fixtures::options(SIXTEEN)), "--draft mtp");
    let golden = Golden::open("logits");
    let case = Case::named("short");
    let tokens = case.sequence();
    let mut compared = 0;
    for depth in [1, 2] {
        let all_logits = golden.rows(&format!("short.mtp.depth{depth}"));
        for (&row, logits) in case.mtp_rows.iter().zip(all_logits) {
            // The layer's row s has token s + 1, which is then the root.
            let Some(&token) = tokens.get(row + 1 + depth) else { continue };
            let opinions = served.engine.survey_head(&tokens[..row + 2 + depth], row + 1).unwrap();
            let opinion = opinions[depth - 1];
            let total: f32 = logits.iter().map(|logit| logit.exp()).sum();
            let best = logits.iter().copied().fold(f32::MIN, f32::max);
            assert_eq!((opinion.depth, opinion.index), (depth, depth));
            assert!(
                (opinion.probability.ln() - logits[token as usize] + total.ln()).abs() < 0.02,
                "{opinion:?}"
            );
            assert!((opinion.confidence.ln() - best + total.ln()).abs() < 0.02, "{opinion:?}");
            assert!(opinion.rank.abs_diff(rank_of(token, &logits)) <= opinion.rank / 20, "{opinion:?}");
            compared += 1;
        }
    }
    assert!(compared >= 4);
}
