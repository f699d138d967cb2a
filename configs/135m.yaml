# SmolLM2-135M's shape, for 1 to 8 GPUs of 80 GB; 5B tokens. Set data.train.
run:
  dir: runs/135m
model:
  layers: 30
  hidden_size: 576
  ffn_size: 1536
  heads: 9
  kv_heads: 3
  vocab_size: 49152
  tie_embeddings: true
  rope_theta: 100000.0
train:
  steps: 10000
  seq_length: 2048
  global_batch_size: 256
  micro_batch_size: 32  # with fewer, an H100 waits for Python
  lr: 2.0e-3
  warmup_steps: 500
  schedule: wsd
  validate_every: 500
checkpoint:
  every: 1000
