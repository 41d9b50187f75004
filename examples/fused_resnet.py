"""A pretrained ResNet-18 gives the same logits after `poolkit.torch.fuse`, and trains alike.

    pip install timm scikit-image
    python examples/fused_resnet.py

The weights, `timm/resnet18.a1_in1k`, are downloaded from Hugging Face on the first run.
"""

import copy

import skimage.data
import timm
import torch

import poolkit.torch

STEPS, BATCH, SIDE = 20, 8, 96


def photographs():
    """Four pictures of 224 x 224, scaled as the model's training images were."""
    pictures = (
        skimage.data.chelsea,
        skimage.data.astronaut,
        skimage.data.coffee,
        skimage.data.rocket,
    )
    images = [torch.from_numpy(picture()).permute(2, 0, 1)[None] / 255 for picture in pictures]
    small = [torch.nn.functional.interpolate(each, 224, mode="area") for each in images]
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (torch.cat(small) - mean) / deviation


def train(model, images):
    """Teach the model which picture a crop is from. Give the losses and the running statistics."""
    optimiser = torch.optim.SGD(model.train().parameters(), 1e-3, momentum=0.9)
    random, losses = torch.Generator().manual_seed(0), []
    for _ in range(STEPS):
        labels = torch.randint(len(images), (BATCH,), generator=random)
        top, left = torch.randint(224 - SIDE, (2,), generator=random)
        crops = images[labels, :, top : top + SIDE, left : left + SIDE]
        loss = torch.nn.functional.cross_entropy(model(crops), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses), list(model.buffers())


def difference(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max()).item()


def main():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    fused, images = poolkit.torch.fuse(copy.deepcopy(model)), photographs()
    with torch.no_grad():
        logits, our_logits = model(images), fused(images)
    # Training magnifies any rounding, so only float64 can tell that from a fault.
    losses, statistics = train(model.double(), images.double())
    our_losses, our_statistics = train(fused.double(), images.double())

    print(f"classes: PyTorch {logits.argmax(1).tolist()}, poolkit {our_logits.argmax(1).tolist()}")
    print(f"the loss falls from {our_losses[0]:.3f} to {our_losses[-1]:.3f}")
    checks = {
        "logits in float32": (difference(our_logits, logits), 1e-5),
        f"{STEPS} losses in float64": (difference(our_losses, losses), 1e-9),
        f"{len(statistics)} buffers": (max(map(difference, our_statistics, statistics)), 1e-9),
    }
    for name, (worst, _) in checks.items():
        print(f"{name}: differ by at most {worst:.1e} of a tensor's largest value")
    if not all(worst < bound for worst, bound in checks.values()):
        raise SystemExit("the results differ by more than rounding")


if __name__ == "__main__":
    main()
