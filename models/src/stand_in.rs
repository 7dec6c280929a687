//! A tokenizer for random weights that came without one, so that they can be run and timed.

use serde_json::{Map, Value as Json, json};

/// Each byte is a token, and any other token spells its own id.
pub fn stand_in_tokenizer(vocabulary: usize) -> String {
    let spelling = |id: usize| if id < 256 { format!("<0x{id:02X}>") } else { format!("<{id}>") };
    let vocab: Map<String, Json> = (0..vocabulary).map(|id| (spelling(id), id.into())).collect();
    let model = json!({ "type": "BPE", "byte_fallback": true, "vocab": vocab, "merges": [] });
    let decoder = json!({ "type": "Sequence", "decoders": [{ "type": "ByteFallback" }, { "type": "Fuse" }] });
    json!({ "model": model, "decoder": decoder }).to_string()
}
