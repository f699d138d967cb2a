# The encoder of tools/experiments/ood_table.py, which supplies the data and the tokenizer.
model:
  causal: false
  # One layer scores the tokens themselves, so those never trained on find no evidence. A second layer
  # finds both other sets as unfamiliar, and which comes out higher then depends on the seed.
  layers: 1
  hidden_size: 64
  ffn_size: 128
  heads: 4
  kv_heads: 4
data:
  holdout: 0.02
train:
  steps: 800
  seq_length: 33 # one example: 32 tokens and an EOS
  global_batch_size: 24
  lr: 0.01
  offset_lr: 0.02
  warmup_steps: 10
  weight_decay: 0.1
  validate_every: 0
objective:
  vacuity: contrast
  weight: 1.0
  corrupted: 0.5
checkpoint:
  every: 0
