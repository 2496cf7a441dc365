"""LwF, and the methods that extend it: AFA and EBLL."""

import copy

import pytest
import torch
from methods.harness import (
    add_task,
    find_changed_tensors,
    get_base_model,
    get_trained_model,
    make_lesson,
    train_copy,
)
from torch.nn import functional as F

from everlearn import TrainingError
from everlearn.losses import attention_map, distillation, generator_loss, mmd
from everlearn.methods import AFA, EBLL, LwF, ebll
from everlearn.methods.afa import DiscriminatorTrainer
from everlearn.training.loop import forward_step
from everlearn.utils.device import fork_seeded_rng


def run_first_step(method, lesson, state=None, *, perturb=True):
    """Return the first batch's step and the method's loss terms for it."""
    method.prepare(lesson, state or {})
    with fork_seeded_rng(0, torch.device("cpu")):
        if perturb:
            for weight in lesson.weights.values():
                weight.mul_(1 + 0.3 * torch.randn(weight.shape))
        step = forward_step(lesson, method, *next(lesson.task.plain()))
        return step, method.losses(step)


def test_lwf_sums_divergence_over_old_heads(data_root):
    lesson = make_lesson(get_trained_model(data_root, "lwf", "first"), data_root, "second")
    _, terms = run_first_step(LwF(strength=3, temperature=4), lesson)
    images, _ = next(lesson.task.plain())
    old_heads = zip(lesson.network(images)[:2], lesson.teacher(images), strict=True)
    expected = 3 * sum(distillation(student, teacher, 4) for student, teacher in old_heads)
    assert terms == {"distillation": expected}
    assert expected > 0


def test_lwf_trains_only_protected_old_heads(data_root):
    before = get_trained_model(data_root, "lwf", "first")
    all_protected = get_trained_model(data_root, "lwf", "first", "second")
    one_protected = train_copy(before, data_root, "second", "lwf", unprotected=["imagenet"])
    assert find_changed_tensors(before.network.heads, one_protected.network.heads) == {
        "1.weight",
        "1.bias",
    }
    assert len(find_changed_tensors(before.network.heads, all_protected.network.heads)) == 4


def test_afa_losses_match_equation_16(data_root):
    method = AFA(strength=2, logits_weight=3, visual_weight=5, semantic_weight=7, temperature=2)
    step, terms = run_first_step(method, make_lesson(get_base_model(), data_root))
    student, teacher = step.student, step.teacher
    scores = method.discriminators["visual"].discriminator(attention_map(student.features))
    expected = {
        "distillation": 2 * 3 * distillation(student.logits[0], teacher.logits[0]),
        "visual": 2 * 5 * generator_loss(scores),
        "semantic": 2 * 7 * mmd(student.embedding, teacher.embedding),
    }
    torch.testing.assert_close(terms, expected)


def test_student_and_discriminator_gradients_are_isolated():
    trainer = DiscriminatorTrainer(4, 8, 2e-4, torch.device("cpu"))
    student = torch.ones(3, 4, requires_grad=True)
    trainer.train_step(student, torch.zeros(3, 4))
    assert student.grad is None
    trainer.compute_generator_loss(student).backward()
    assert student.grad.any()
    assert all(weight.grad is None for weight in trainer.discriminator.parameters())


def test_discriminator_learns_to_separate_student_from_teacher():
    with fork_seeded_rng(0, torch.device("cpu")):
        trainer = DiscriminatorTrainer(4, 500, 2e-4, torch.device("cpu"))
        student, teacher = torch.eye(4)[:2, None] + 0.1 * torch.randn(2, 16, 4)
    before = trainer.compute_generator_loss(student)
    accuracies = [trainer.train_step(student, teacher) for _ in range(50)]
    assert accuracies[0] < accuracies[-1] == 1
    assert (
        trainer.compute_generator_loss(student) > before > trainer.compute_generator_loss(teacher)
    )


def test_discriminator_is_not_stored(data_root):
    afa, finetuned = (get_trained_model(data_root, name, "first") for name in ("afa", "finetune"))
    assert not afa.state.states["afa"]
    assert afa.network.state_dict().keys() == finetuned.network.state_dict().keys()


@pytest.mark.slow
def test_dropout_does_not_affect_semantic_loss(data_root):
    lesson = make_lesson(get_base_model("alexnet"), data_root)
    with lesson.network.set_dropout(True):
        step, terms = run_first_step(AFA(strength=1, semantic_weight=1), lesson, perturb=False)
        assert any(module.training for module in lesson.network.modules())
    assert mmd(step.student.embedding, step.teacher.embedding) > 0.1
    assert terms["semantic"].abs() < 1e-5


@pytest.mark.parametrize(
    "option",
    ["logits=l2", "visual=l2", "semantic=l2", "semantic=adversarial", "discriminator_width=7"],
)
def test_each_ablation_changes_backbone(data_root, option):
    ablated = train_copy(get_base_model(), data_root, "first", f"afa:{option}")
    assert find_changed_tensors(
        get_trained_model(data_root, "afa", "first").network.backbone, ablated.network.backbone
    )


@pytest.mark.parametrize(
    ("name", "extra_terms"),
    [
        ("lwf", set()),
        ("afa", {"visual", "visual_discriminator_accuracy", "semantic"}),
        ("afa-adv", {"visual", "visual_discriminator_accuracy"}),
        ("afa-mmd", {"semantic"}),
        ("ebll", {"codes"}),
    ],
)
def test_history_contains_each_loss_term(data_root, name, extra_terms):
    result = add_task(copy.copy(get_base_model()), data_root, "first", name)
    assert [epoch.keys() for epoch in result.history] == 2 * [
        {"task", "distillation", *extra_terms}
    ]


def test_ebll_loss_sums_code_drift_over_old_tasks(data_root):
    model = get_trained_model(data_root, "ebll", "first")
    state = model.state.states["ebll"]
    method = EBLL(strength=2, code_weight=3)
    step, terms = run_first_step(method, make_lesson(model, data_root, "second"), state)

    def encode(head_index, outputs):
        encoder = state[f"{head_index}.weight"], state[f"{head_index}.bias"]
        return F.linear(outputs.features.flatten(1), *encoder).sigmoid()

    drifts = [
        F.mse_loss(encode(head_index, step.student), encode(head_index, step.teacher))
        for head_index in (0, 1)
    ]
    torch.testing.assert_close(terms["codes"], 2 * 3 * sum(drifts), rtol=1e-3, atol=0)
    assert [len(state[f"{head_index}.bias"]) for head_index in (0, 1)] == [300, 100]


def test_ebll_encoder_is_not_saturated_on_next_task(data_root):
    model = get_trained_model(data_root, "ebll", "first")
    images, _ = next(make_lesson(model, data_root, "second").task.plain())
    features, state = (
        model.network.backbone.forward_features(images).flatten(1),
        model.state.states["ebll"],
    )
    codes = F.linear(features, state["1.weight"], state["1.bias"]).sigmoid()
    assert (codes * (1 - codes)).mean() > 0.1
    assert codes.std(dim=0).mean() > 0.05


def test_ebll_stored_encoder_matches_autoencoder():
    with fork_seeded_rng(0, torch.device("cpu")):
        features = 5 + 3 * torch.randn(8, 6, 2, 2).to(memory_format=torch.channels_last)
        features[:, 0] = 0  # A dead channel.
        autoencoder = ebll.Autoencoder(features, code_size=5)
    codes = []
    autoencoder.decoder.register_forward_pre_hook(lambda _, inputs: codes.extend(inputs))
    autoencoder(features)
    stored = F.linear(features.flatten(1), *autoencoder.get_encoder_parameters()).sigmoid()
    torch.testing.assert_close([stored], codes)


def test_ebll_rejects_saturated_encoder(data_root, monkeypatch):
    monkeypatch.setattr(torch.nn.init, "normal_", lambda weight: weight.detach().normal_(0, 1e4))
    with pytest.raises(TrainingError, match="saturated"):
        train_copy(get_base_model(), data_root, "first", "ebll")


def test_discriminator_rate_sets_its_optimizer(data_root):
    method = AFA(discriminator_rate=0.05)
    run_first_step(method, make_lesson(get_base_model(), data_root))
    assert method.discriminators["visual"].optimizer.defaults["lr"] == 0.05
