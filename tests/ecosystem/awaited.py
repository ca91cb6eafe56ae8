"""The demands that a case fails today, and why. Each is a strict expected failure, so a mend must remove its entry."""

_FUSED_HEAD = {"quiet under observers": "TRL computes the loss without calling the head, so log_z warns of no value"}
_NEVER_CALLED = dict.fromkeys(["probed", "line"], "the library calls the policy's parts and never the policy")
_SHARDED = dict.fromkeys(
    ["quiet under observers", "probed", "unchanged under autopsy", "line"],
    "DeepSpeed keeps the step and the optimizer's state to itself",
)

AWAITED = {
    "trl sft": _FUSED_HEAD,
    "trl sft lora": _FUSED_HEAD,
    "trl dpo": _FUSED_HEAD,
    "trl dpo lora": _FUSED_HEAD,
    "trl grpo": _FUSED_HEAD,
    "trl grpo lora": _FUSED_HEAD,
    "sb3 ppo": _NEVER_CALLED,
    "sb3 dqn": _NEVER_CALLED,
    "sb3 sac": _NEVER_CALLED,
    "deepspeed zero-2": _SHARDED,
}
