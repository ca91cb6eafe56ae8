# python recipes/outlier_channels.py
defaults:
  - monitorkit: calibration  # from the installed package
  - _self_

model:
  name: distilbert/distilgpt2  # any causal language model: a name on Hugging Face, or a folder
  dtype: float32  # or bfloat16, or auto for the checkpoint's own

data:
  path: null  # a UTF-8 text file; by default the help text that ships with Python
  context: 128  # tokens per sample
  samples: 32  # at most; they are spread evenly over the text
  batch_size: 4

top: 3  # channels shown per block

monitors:
  block_channels:
    source: output
    stats: [absmax, rms]
    channel_dim: -1
    layers: '@block'
    stage: validate
    over: run
    to: file

trainer:
  _target_: lightning.Trainer
  default_root_dir: ${hydra:runtime.output_dir}
  accelerator: auto
  devices: 1
  logger: false
  enable_checkpointing: false

hydra:
  job_logging:
    root:
      level: WARNING  # at INFO, every request of the download is printed
