# SmolLM2-135M on grade-school science questions, in small steps that suit a CPU. Set data.train.
run:
  dir: runs/arc_easy
model:
  init_from: HuggingFaceTB/SmolLM2-135M
  choice_head: random_set
  context_length: 512
data:
  holdout: 0
train:
  # In a second epoch the model is seldom wrong, and then nothing teaches the width.
  epochs: 1
  seq_length: 256
  global_batch_size: 2
  micro_batch_size: 2
  precision: native
  lr: 1.0e-4
  warmup_steps: 10
  freeze: [embedding.*, "decoder.layers.{0..19}.*"]
