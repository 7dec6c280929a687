"""Opens a bundle's tokenizer as MLPerf's client does. Usage: bundled_tokenizer.py FOLDER CHECKPOINT"""

import sys

from transformers import AutoTokenizer

bundled, original = (AutoTokenizer.from_pretrained(folder) for folder in sys.argv[1:])
chat = [{"role": "user", "content": "def caf\u00e9(): return 12345"}]
assert bundled.apply_chat_template(chat)["input_ids"] == original.apply_chat_template(chat)["input_ids"]
assert bundled.eos_token_id == original.eos_token_id
