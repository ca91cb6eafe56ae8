# @package _global_
# Readings still go to monitorkit's own record.
logger: false
