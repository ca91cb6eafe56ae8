# python recipes/train.py trainer=fsdp
defaults: [ddp]

strategy:  # FSDP2: the model shards itself in `configure_model`
  _target_: lightning.pytorch.strategies.ModelParallelStrategy
  data_parallel_size: ${..devices}
  tensor_parallel_size: 1
