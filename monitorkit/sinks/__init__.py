"""Where results go: the Trainer's loggers, W&B, the local record and the console."""
