"""The demands that a case fails today, and why. Each is a strict expected failure, so a mend must remove its entry."""

_FUSED_HEAD = {"quiet under observers": "TRL computes the loss without calling the head, so log_z warns of no value"}
_REPLAYED = {"unchanged under doctor": "a probe generates again, and calls the reward function again"}
_NOT_ADAM = {"quiet under observers": "the signals that are Adam's warn of an optimizer that is not Adam, or wraps it"}
_UNOBSERVED = dict.fromkeys(
    ["true norm", "quiet under observers", "quiet under doctor"],
    "gradients are only read at `observe`, which a library's own loop does not call",
)
_SHARDED = dict.fromkeys(
    ["true norm", "quiet under observers", "quiet under doctor"], "the gradients in DeepSpeed's partitions are not read"
)

AWAITED = {
    "trl sft": _FUSED_HEAD,
    "trl sft lora": _FUSED_HEAD,
    "trl dpo": _FUSED_HEAD,
    "trl dpo lora": _FUSED_HEAD,
    "trl grpo": _FUSED_HEAD | _REPLAYED,
    "trl grpo lora": _REPLAYED,
    "sb3 ppo": _UNOBSERVED,
    "sb3 dqn": _UNOBSERVED,
    "sb3 sac": _UNOBSERVED,
    "timm lookahead": _NOT_ADAM,
    "muon beside adamw": {"true norm": "the total is the first optimizer's share"},
    "schedule-free": _NOT_ADAM,
    "schedule-free wrapper": _NOT_ADAM,
    "lightning lookahead": _NOT_ADAM,
    "lightly simclr": _NOT_ADAM,
    "lightly moco": _NOT_ADAM,
    "deepspeed zero-2": _SHARDED,
}
