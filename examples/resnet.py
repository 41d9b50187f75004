"""A pretrained ResNet-50 gives the same logits and gradients after `poolkit.torch.convert`.

    pip install transformers scikit-image
    python examples/resnet.py

The weights, `microsoft/resnet-50`, are downloaded from Hugging Face on the first run.
"""

import skimage.data
import torch
from transformers import ResNetForImageClassification

import poolkit.torch


def photograph():
    """A cat, prepared as the model's training images were."""
    image = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
    left = (image.shape[3] - image.shape[2]) // 2
    square = image[..., left : left + image.shape[2]]
    small = torch.nn.functional.interpolate(square, 224, mode="bicubic", antialias=True)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    return (small - mean) / deviation


def run(model, image):
    """The logits, and the gradients of the best class's loss."""
    inputs = {"image": image.clone().requires_grad_(), **dict(model.named_parameters())}
    logits = model(inputs["image"]).logits
    loss = torch.nn.functional.cross_entropy(logits, logits.argmax(1))
    gradients = torch.autograd.grad(loss, list(inputs.values()))
    return logits.detach(), dict(zip(inputs, gradients, strict=True))


def difference(ours, theirs):
    return ((ours - theirs).abs().max() / theirs.abs().max().clamp(min=1e-30)).item()


def main():
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    image = photograph()
    logits, gradients = run(model, image)
    poolkit.torch.convert(model)
    our_logits, our_gradients = run(model, image)

    for name, module in model.named_modules():
        if type(module).__module__ == "poolkit.torch.nn":
            print(f"converted {name}: {module}")
    for name, scores in ("PyTorch", logits), ("poolkit", our_logits):
        chance, label = scores[0].softmax(0).max(0)
        print(f"{name}: {model.config.id2label[label.item()]} ({chance:.2%})")
    differences = {
        "logits": difference(our_logits, logits),
        f"{len(gradients)} gradients": max(
            difference(our_gradients[name], gradients[name]) for name in gradients
        ),
    }
    for name, worst in differences.items():
        print(f"{name}: differ by at most {worst:.1e} of a tensor's largest value")
    if not all(worst < 1e-4 for worst in differences.values()):
        raise SystemExit("the results differ by more than rounding")


if __name__ == "__main__":
    main()
