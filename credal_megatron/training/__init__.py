"""The training loop: Megatron's schedule drives one DeepSpeed engine on each rank."""
