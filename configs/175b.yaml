# GPT-3's depth and width as a Llama, for a multiple of 128 GPUs of 80 GB; 3.4T tokens. Set data.train.
run:
  dir: runs/175b
model:
  layers: 96
  hidden_size: 12288
  ffn_size: 39680
  heads: 96
  kv_heads: 8
  vocab_size: 128256
  tie_embeddings: false
  rope_theta: 500000.0
  init_std: 0.006
train:
  steps: 200000
  seq_length: 8192
  global_batch_size: 2048
  micro_batch_size: 1
  lr: 8.0e-5
  warmup_steps: 4000
  recompute: true  # for room on 128 GPUs; credal plan finds faster layouts without it
  validate_every: 500
parallel:
  tensor: 8
  pipeline: 16
  interleave: 2
checkpoint:
  every: 250
