# @package monitors.step_time
# Seconds per step and seconds waiting for data, and monitorkit's own share.
defaults: [/monitorkit/base]
source: run
stats: [step_secs, data_secs, monitor_share]
every: ${monitorkit.every}
start: 0
stop: null
