# SmolLM2-135M-Instruct on instruction data, in small steps that suit a CPU. Set data.train.
run:
  dir: runs/dolly
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  holdout: 0.04
train:
  epochs: 1
  seq_length: 1024
  global_batch_size: 4
  micro_batch_size: 1
  lr: 1.0e-4
