# python recipes/train.py
defaults:
  - _self_
  - model: gpt
  - data: text
  - trainer: default
  - logger: wandb
  - monitorkit: health  # from the installed package, as is the `monitors` group
  - experiment: null

seed: 0

callbacks:
  progress_bar:  # Lightning's rich bar shows "Epoch 0/-2" when a run is counted in steps
    _target_: lightning.pytorch.callbacks.TQDMProgressBar
    refresh_rate: 10
