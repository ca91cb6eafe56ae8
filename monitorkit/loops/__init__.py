"""The adapters to training frameworks. Nothing else imports one."""
