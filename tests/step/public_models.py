"""The memory-hungry parts of current public models and losses, written the plain way at small sizes.

Each has one kind of array that dwarfs all others, such as the logits or the scores. `largest` is its number of entries.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

BATCH, TOKENS, WIDTH, WORDS, HEADS, ITEMS = 2, 256, 16, 2048, 4, 1024
LOGITS, SCORES = BATCH * TOKENS * WORDS, HEADS * 512 * 512


class Program(NamedTuple):
    loss: Callable
    shapes: dict
    largest: int


PROGRAMS = {}


def program(largest, **shapes):
    def register(loss):
        PROGRAMS[loss.__name__] = Program(loss, shapes, largest)
        return loss

    return register


def integers(high, *shape):
    return jnp.asarray(np.random.default_rng(high).integers(high, size=shape), jnp.int32)


cross_entropy = optax.softmax_cross_entropy_with_integer_labels


def rms_norm(x):
    return x * lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


# Losses on the logits of a language model

head = program(LOGITS, hidden=(BATCH, TOKENS, WIDTH), head=(WIDTH, WORDS), other=(WIDTH, WORDS))


def tokens_and_mask():
    return integers(WORDS, BATCH, TOKENS), integers(4, BATCH, TOKENS) > 0


def next_token_logprobs(logits):
    tokens, mask = tokens_and_mask()
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), tokens[:, 1:, None], -1)[..., 0]
    return logprobs * mask[:, 1:]


def policy_and_reference(p):
    return next_token_logprobs(p["hidden"] @ p["head"]), lax.stop_gradient(
        next_token_logprobs(p["hidden"] @ p["other"])
    )


def with_accuracy(loss, logits, labels):
    """A metric rides on the loss's value, and adds nothing to its gradient."""
    return loss + jnp.mean(logits.argmax(-1) == labels)


@head
def soft_capped_logits(p):
    logits, (tokens, _) = 30 * jnp.tanh(p["hidden"] @ p["head"] / 30), tokens_and_mask()
    return with_accuracy(cross_entropy(logits[:, :-1], tokens[:, 1:]).mean(), logits[:, :-1], tokens[:, 1:])


@head
def flattened_with_ignored_labels(p):
    tokens, mask = tokens_and_mask()
    logits, labels = (p["hidden"] @ p["head"])[:, :-1].reshape(-1, WORDS), jnp.where(mask, tokens, -100)[:, 1:].ravel()
    losses = jnp.where(labels >= 0, cross_entropy(logits, jnp.maximum(labels, 0)), 0)
    return with_accuracy(losses.sum() / (labels >= 0).sum(), logits, labels)


@head
def z_loss(p):
    logits = p["hidden"] @ p["head"]
    return -next_token_logprobs(logits).mean() + 1e-2 * jnp.mean(jax.nn.logsumexp(logits, -1) ** 2)


@head
def label_smoothing(p):
    targets = optax.smooth_labels(jax.nn.one_hot(tokens_and_mask()[0], WORDS), 0.1)
    return optax.softmax_cross_entropy((p["hidden"] @ p["head"])[:, :-1], targets[:, 1:]).mean()


@head
def distillation(p):
    student, teacher = (jax.nn.log_softmax((p["hidden"] @ p[name])[:, :-1] / 2) for name in ("head", "other"))
    teacher = lax.stop_gradient(teacher)
    mixture = jnp.logaddexp(student, teacher) - np.log(2)
    return sum(jnp.sum(jnp.exp(side) * (side - mixture), -1).mean() for side in (student, teacher))


@head
def top_k_distillation(p):
    best, words = lax.top_k(lax.stop_gradient(p["hidden"] @ p["other"])[:, :-1], 8)
    student = jnp.take_along_axis(jax.nn.log_softmax(p["hidden"] @ p["head"])[:, :-1], words, -1)
    return -jnp.sum(jax.nn.softmax(best) * student, -1).mean()


@head
def multi_token_prediction(p):
    logits, (tokens, _) = p["hidden"] @ p["head"], tokens_and_mask()
    loss = sum(cross_entropy(logits[:, :-ahead], tokens[:, ahead:]).mean() for ahead in (1, 2, 3))
    return with_accuracy(loss, logits[:, :-2], tokens[:, 2:])


@head
def grpo_with_entropy(p):
    completion, (tokens, _) = 200, tokens_and_mask()
    logprobs = jax.nn.log_softmax((p["hidden"] @ p["head"])[:, -completion - 1 : -1] / 0.9)
    chosen = jnp.take_along_axis(logprobs, tokens[:, -completion:, None], -1)[..., 0]
    ratio, advantages = jnp.exp(chosen + 8), jnp.array([[1.0], [-1.0]])
    surrogate = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
    return -surrogate.mean() + 0.1 * jnp.sum(jnp.exp(logprobs) * logprobs, -1).mean()


@head
def kto(p):
    policy, reference = policy_and_reference(p)
    rewards = 0.1 * (policy - reference).sum(1)
    baseline = lax.stop_gradient(jnp.maximum(rewards.mean(), 0))
    return jnp.mean(1 - jax.nn.sigmoid(jnp.array([1.0, -1.0]) * (rewards - baseline)))


@head
def orpo(p):
    chosen, rejected = (next_token_logprobs(each).mean() for each in jnp.split(p["hidden"] @ p["head"], 2))
    odds = chosen - rejected - jnp.log1p(-jnp.exp(chosen)) + jnp.log1p(-jnp.exp(rejected))
    return -chosen - 0.1 * jax.nn.log_sigmoid(odds)


@head
def simpo_with_logged_logits(p):
    logits = p["hidden"] @ p["head"]
    rewards = next_token_logprobs(logits).mean(1)
    return -jax.nn.log_sigmoid(2 * (rewards[0] - rewards[1]) - 0.5) + lax.stop_gradient(logits[:1, :-1].mean())


@head
def masked_words_at_gathered_positions(p):
    positions = integers(TOKENS, BATCH, 40)
    logits = jnp.take_along_axis(p["hidden"] @ p["head"], positions[..., None], 1)
    labels = integers(WORDS, BATCH, 40)
    return with_accuracy(cross_entropy(logits, labels).mean(), logits, labels)


@head
def text_after_an_image(p):
    logits, (tokens, _) = (p["hidden"] @ p["head"])[:, 160:].astype(jnp.float32), tokens_and_mask()
    logits = logits.at[..., 2000:].set(-1e9)
    return with_accuracy(cross_entropy(logits[:, :-1], tokens[:, 161:] % 2000).mean(), logits[:, :-1], tokens[:, 161:])


@head
def ctc(p):
    labels = 1 + integers(WORDS - 1, BATCH, 8)
    return (
        optax.ctc_loss(p["hidden"] @ p["head"], jnp.zeros((BATCH, TOKENS)), labels, jnp.zeros((BATCH, 8))).mean() / 99
    )


# Losses on all pairs of a batch

pairs = program(ITEMS**2, left=(ITEMS, WIDTH), right=(ITEMS, WIDTH))


@pairs
def siglip(p):
    return -jax.nn.log_sigmoid((2 * jnp.eye(ITEMS) - 1) * (p["left"] @ p["right"].T - 3)).sum(1).mean()


@pairs
def clip_both_ways(p):
    logits = p["left"] @ p["right"].T
    return -(jnp.diag(jax.nn.log_softmax(logits, 0)) + jnp.diag(jax.nn.log_softmax(logits, 1))).mean()


@pairs
def simclr(p):
    logits = jnp.fill_diagonal(p["left"] @ p["left"].T, -1e9, inplace=False)
    positives = jnp.concatenate([jnp.diagonal(logits, ITEMS // 2), jnp.diagonal(logits, -ITEMS // 2)])
    return jnp.mean(jax.nn.logsumexp(logits, 1) - positives)


@pairs
def vector_quantisation(p):
    distances = jnp.sum(p["left"] ** 2, 1)[:, None] - 2 * p["left"] @ p["right"].T + jnp.sum(p["right"] ** 2, 1)
    codes = jax.nn.one_hot(distances.argmin(1), ITEMS) @ p["right"]
    usage = jax.nn.softmax(-distances).mean(0)
    return jnp.mean((codes - p["left"]) ** 2) + 0.1 * jnp.sum(usage * jnp.log(usage))


@program(64 * 64 * 256, features=(1, 64, 64, 4), kernel=(1, 1, 4, 256))
def segmentation_dice(p):
    logits = lax.conv_general_dilated(
        p["features"], p["kernel"], (1, 1), "SAME", (1, 1), (1, 1), ("NHWC", "HWIO", "NHWC")
    )
    shares, targets = jax.nn.softmax(logits), jax.nn.one_hot(integers(256, 1, 64, 64), 256)
    return 1 - jnp.mean(2 * (shares * targets).sum((1, 2)) / (shares.sum((1, 2)) + targets.sum((1, 2))))


@program(8192 * 128, nodes=(128, 4), message=(4, 128))
def graph_messages(p):
    senders, receivers = integers(128, 2, 8192)
    messages = jax.nn.silu((p["nodes"][senders] - p["nodes"][receivers]) @ p["message"])
    return jnp.mean(jax.ops.segment_sum(messages, receivers, 128) ** 2) / 99


# Attention and its substitutes, at 512 tokens

QKV = dict.fromkeys("qkv", (512, HEADS, 4))
attention = program(SCORES, **QKV)


def distances(length=512):
    return jnp.arange(length)[:, None] - jnp.arange(length)


def scores_of(queries, keys):
    return jnp.einsum("...qhd,...khd->...hqk", queries, keys)


def mixed(scores, values):
    return jnp.sum(jnp.einsum("...hqk,...khd->...qhd", jax.nn.softmax(scores), values) ** 2)


@attention
def alibi(p):
    slopes = 2.0 ** -jnp.arange(1, HEADS + 1)[:, None, None]
    return mixed(jnp.where(distances() >= 0, scores_of(p["q"], p["k"]) - slopes * distances(), -1e9), p["v"])


@attention
def sliding_window_with_qk_norm(p):
    scores = 50 * jnp.tanh(scores_of(rms_norm(p["q"]), rms_norm(p["k"])) / 50)
    return mixed(jnp.where((distances() >= 0) & (distances() < 100), scores, -jnp.inf), p["v"])


@program(SCORES, **QKV, rotary=(512, 4))
def latent_attention(p):
    scores = scores_of(p["q"], p["k"]) + jnp.einsum("qhd,kd->hqk", p["q"][..., ::-1], p["rotary"])
    return mixed(scores + jnp.triu(jnp.full((512, 512), -1e9), 1), p["v"])


@program(SCORES, **QKV, table=(32, HEADS))
def t5_bias(p):
    far = 8 + (jnp.log(jnp.maximum(jnp.abs(distances()), 8) / 8) / np.log(16) * 8).astype(jnp.int32)
    buckets = 16 * (distances() < 0) + jnp.where(jnp.abs(distances()) < 8, jnp.abs(distances()), jnp.minimum(far, 15))
    return mixed(scores_of(p["q"], p["k"]) + p["table"][buckets].transpose(2, 0, 1), p["v"])


@program(SCORES, **QKV, table=(31 * 63, HEADS))
def swin_bias(p):
    rows, columns = jnp.divmod(jnp.arange(512), 32)
    index = (rows[:, None] - rows + 15) * 63 + columns[:, None] - columns + 31
    bias = p["table"][index.ravel()].reshape(512, 512, HEADS)
    return mixed(scores_of(p["q"], p["k"]) + bias.transpose(2, 0, 1), p["v"])


@program(SCORES, **QKV, positions=(512, HEADS, 4))
def relative_shift(p):
    """As in Transformer-XL and the Conformer."""
    relative = jnp.pad(scores_of(p["q"], p["positions"]), [(0, 0), (0, 0), (1, 0)])
    return mixed(scores_of(p["q"], p["k"]) + relative.reshape(HEADS, 513, 512)[:, 1:], p["v"])


@attention
def differential_attention(p):
    weights = jax.nn.softmax(jnp.where(distances() >= 0, scores_of(p["q"], p["k"]), -1e9))
    return jnp.sum(jnp.einsum("hqk,khd->qhd", weights[::2] - 0.4 * weights[1::2], p["v"][:, :2]) ** 2)


@program(SCORES, **QKV, text=(32, HEADS, 4), time=(HEADS, 4))
def joint_attention_of_a_dit(p):
    queries, keys, values = (jnp.concatenate([p["text"], p[name][32:] * (1 + p["time"])]) for name in "qkv")
    padding = jnp.where(jnp.arange(512) // 8 == 3, -1e9, 0)
    return mixed(scores_of(queries, keys) + padding, values)


@program(SCORES, **QKV, gates=(HEADS, 512))
def gated_linear_attention(p):
    decay = jnp.cumsum(jax.nn.log_sigmoid(p["gates"] + 3), 1)
    weights = scores_of(p["q"], p["k"]) * jnp.exp(jnp.where(distances() >= 0, decay[:, :, None] - decay[:, None], -99))
    return jnp.mean(jnp.einsum("hqk,khd->qhd", weights, p["v"]) ** 2)


@program(HEADS * 4 * 256 * 256, **dict.fromkeys("qkv", (4, 256, HEADS, 2)), gates=(4, HEADS, 256))
def chunks_of_mamba_2(p):
    steps = -jax.nn.softplus(p["gates"] - 3)
    repeated = jnp.where(distances(256) > 0, steps[..., None], 0)
    decay = jnp.exp(jnp.where(distances(256) >= 0, jnp.cumsum(repeated, -2), -jnp.inf))
    within = jnp.einsum("chqk,ckhd->cqhd", scores_of(p["q"], p["k"]) * decay, p["v"])
    states = jnp.einsum("ckhn,chk,ckhd->chnd", p["k"], decay[:, :, -1], p["v"])
    carried = jnp.concatenate([jnp.zeros_like(states[:1]), states[:-1]])
    across = jnp.einsum("cqhn,chnd,chq->cqhd", p["q"], carried, jnp.exp(jnp.cumsum(steps, -1)))
    return jnp.mean((within + across) ** 2)


# Feed-forward layers and experts


@program(1024 * 1024, x=(1024, 8), up=(8, 1024), down=(512, 8))
def fused_gate_and_up(p):
    gate, up = jnp.split(p["x"] @ p["up"], 2, -1)
    return jnp.mean(((jax.nn.silu(gate) * up) @ p["down"]) ** 2)


@program(1024 * 4 * 256, x=(1024, 8), router=(8, 4), up=(4, 8, 16), down=(4, 16, 8))
def experts_with_capacity(p):
    shares = jax.nn.softmax(p["x"] @ p["router"])
    chosen = jax.nn.one_hot(shares.argmax(1), 4)
    dispatch = chosen[..., None] * jax.nn.one_hot((jnp.cumsum(chosen, 0) - 1).astype(jnp.int32), 256)
    hidden = jax.nn.gelu(jnp.einsum("ecd,edf->ecf", jnp.einsum("tec,td->ecd", dispatch, p["x"]), p["up"]))
    out = jnp.einsum("tec,ecd->td", dispatch * shares[..., None], jnp.einsum("ecf,efd->ecd", hidden, p["down"]))
    return jnp.mean(out**2) + jnp.sum(shares.mean(0) * chosen.mean(0))


@program(2048 * 512, x=(1024, 4), router=(4, 2), up=(2, 4, 512), down=(2, 512, 4))
def ragged_experts(p):
    gates, chosen = lax.top_k(jax.nn.sigmoid(p["x"] @ p["router"]), 2)
    order, sizes = jnp.argsort(chosen.ravel()), jnp.bincount(chosen.ravel(), length=2)
    out = lax.ragged_dot(jax.nn.silu(lax.ragged_dot(p["x"][order // 2], p["up"], sizes)), p["down"], sizes)
    return jnp.mean(jnp.zeros_like(p["x"]).at[order // 2].add(out * gates.ravel()[order, None]) ** 2)


@program(1024 * 1024, x=(1024, 8), encoder=(8, 1024), decoder=(1024, 8))
def top_k_autoencoder(p):
    latents = p["x"] @ p["encoder"]
    best, places = lax.top_k(latents, 4)
    sparse = jnp.zeros_like(latents).at[jnp.arange(1024)[:, None], places].set(jax.nn.relu(best))
    return jnp.mean((sparse @ p["decoder"] - p["x"]) ** 2)
