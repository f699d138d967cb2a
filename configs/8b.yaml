# Llama 3 8B's shape, for 8 to 512 GPUs of 80 GB; 210B tokens. Set data.train.
run:
  dir: runs/8b
model:
  layers: 32
  hidden_size: 4096
  ffn_size: 14336
  heads: 32
  kv_heads: 8
  vocab_size: 128256
  tie_embeddings: false
  rope_theta: 500000.0
train:
  steps: 50000
  seq_length: 8192
  global_batch_size: 512
  micro_batch_size: 1
  lr: 3.0e-4
  warmup_steps: 2000
  validate_every: 500
parallel:
  tensor: 4
checkpoint:
  every: 500
