_target_: lightning.pytorch.loggers.WandbLogger
_convert_: all  # W&B takes its settings as a plain dict
save_dir: ${hydra:runtime.output_dir}
project: ${oc.env:WANDB_PROJECT,monitorkit}
name: null
mode: ${wandb_mode:}  # offline unless you are logged in
settings:
  quiet: true  # the recipe ends with a summary of its own
