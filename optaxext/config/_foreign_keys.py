"""The keys of other libraries' recipes, and where the same setting goes in optaxext.

Each table maps a regular expression for a whole key, in lower case and with underscores, to its counterpart.
"""

# Settings that a config holds under another name, or in another place.
RENAMED = {
    "lr|learning_rate": "learning_rate (or lr)",
    "(peak|base|max)_(lr|learning_rate)|peak(_value)?|learning_rate_base": "learning_rate",
    "type|_target_|_component_|class(_name|_path)?": "name",
    "optim|frozen|opt|(opt|optim|optimizer)_(type|name|cls|class)": "optimizer",
    "param(eter)?_groups": "groups",
    "(lr_)?scheduler(_type)?|(lr|learning_rate)_schedule": "schedule",
    "max_grad_norm|max_norm|clip_grad(_norm)?|grad(ient)?_clip(ping|_val|_norm|ping_threshold)?": "clip_norm",
    "grad(ient)?_accum(ulation)?(_steps)?|accumulate_grad_batches|update_freq": "accumulate",
    "(use_)?ema(_decay)?": "average_weights",
    "offload_optimizer|cpu_offload": "offload",
    "fp16|loss_scale|dynamic_scale": "dynamic_loss_scale",
    "(adam_)?betas": "optimizer.b1 (or momentum, or beta1) and optimizer.b2",
    "(adam_)?(beta_?1|b1)": "optimizer.b1 (or momentum)",
    "(adam_)?(beta_?2|b2)": "optimizer.b2",
    "(adam_)?eps(ilon)?": "optimizer.eps",
    "mask": "optimizer.weight_decay_mask",
    "mu_dtype": "optimizer.dtype_momentum",
    "eps2": "optimizer.min_parameter_scale",
    "scale_parameter": "optimizer.multiply_by_parameter_scale",
    "clip_threshold": "optimizer.clipping_threshold",
    "(adam_)?weight_decay": "optimizer.weight_decay",
    "warmup_(ratio|steps_fraction)": "schedule.warmup_fraction",
    "(num_|lr_)?warmup(_steps|_updates|_iters|_num_steps)?": "schedule.warmup_steps",
    "(lr_)?decay_(type|style|shape)": "schedule.shape",
    "num_decay_steps": "schedule.decay_steps",
    # Optax's decay_steps counts the whole run, and that of warmup_stable_decay only its last phase.
    "decay_steps": "schedule.total_steps (or schedule.decay_steps, where that exists)",
    "decay_ratio": "schedule.decay_fraction",
    "(total|max|num_train(ing)?|total_num|learning_rate_schedule)_steps|max_update": "schedule.total_steps",
}

_LIMIT = 'Give ox.train_step a memory_limit, such as "24GiB",'

# Settings of the training step or of the loop, which a config does not describe.
OUTSIDE_THE_OPTIMIZER = {
    "optimizer_in_(bwd|backward)|in_backward|fused_backward(_pass)?|layerwise_optimizer": (
        "ox.train_step steps each layer inside the backward pass by default."
    ),
    r"(enable_|use_)?(activation|grad(ient)?)_checkpoint\w*|(use_)?remat\w*|recompute\w*": (
        f"{_LIMIT} and it recomputes as many activations as it must."
    ),
    r"(enable_)?(activation_offload\w*|offload_activations)": f"{_LIMIT} and it offloads activations where that helps.",
    r"memory_limit|max_memory|chunked_\w+|num_output_chunks": f"{_LIMIT} and it plans the step to fit.",
    r"fuse_attention|(use_)?flash_att\w+|attn_implementation": "ox.train_step fuses attention by default.",
    "(torch_)?compile|jit|donate": "ox.train_step compiles the step, and donates its parameters and state.",
    r"save_(steps|interval|every\w*|total_limit)|checkpoint(er|_period|_dir)?|output_dir|resume_from_checkpoint": (
        "Use ox.checkpoint.Checkpointer in your loop."
    ),
    r"\w*batch_size\w*|(num_|max_|num_train_)?epochs": "Set it in your training loop.",
}

# The keys under which DeepSpeed, Keras, Lightning and others nest an optimizer's or a schedule's arguments.
NESTED_ARGUMENTS = "params|args|kwargs|arguments|init_args|config|options"

FINAL_RATE = r"((min|end|final)_(lr|learning_rate)|(lr|eta|learning_rate)_(min|end|final))(_[a-z]+)?"

# The schedules do not agree on how to give the final rate, so a value cannot simply be moved.
FINAL_RATE_ARGUMENTS = {
    "min_ratio": "as a fraction of the peak",
    "end_value": "itself",
    "alpha": "as a fraction of the peak",
    "final_div_factor": "as a divisor of the first rate",
}

SCHEDULE_NAMES = {
    "wsd|trapezoid(al)?": "warmup_stable_decay",
    "noam|[ir]sqrt|inv_sqrt": "inverse_sqrt",
}
