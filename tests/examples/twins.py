"""The programs of apps/examples in PyTorch. Writes their data and results to fixtures/examples.

Each twin trains for five steps, with the weights, rows and noise that its example draws.
"""

import gzip
import math
import struct
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from draws import DefaultGenerator, RandomScope, batch
from safetensors.torch import save_file
from torch import Tensor, nn

FOLDER = Path(__file__).parent.parent / "fixtures" / "examples"
STEPS = 5
Result = tuple[nn.Module, list[float]]


@torch.no_grad()
def start(model: nn.Module, generator: DefaultGenerator) -> None:
    """Draws the parameters as Lockstep's constructors do."""
    for layer in model.modules():
        for parameter in layer.parameters(recurse=False):
            if isinstance(layer, nn.Embedding):
                parameter.copy_(generator.draw(parameter, normal=True))
            elif not isinstance(layer, nn.GroupNorm):
                fan_in = (
                    layer.hidden_size if isinstance(layer, nn.LSTM) else layer.weight[0].numel()
                )
                parameter.copy_((generator.draw(parameter) - 0.5) * (2 / math.sqrt(fan_in)))


def descend(loss: Tensor, optimizer: torch.optim.Optimizer, clip: float = math.inf) -> float:
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], clip)
    optimizer.step()
    return loss.item()


def vae(images: Tensor) -> Result:
    model = nn.ModuleDict(
        {
            "encoder": nn.Linear(784, 400),
            "to_mean": nn.Linear(400, 20),
            "to_log_variance": nn.Linear(400, 20),
            "decoder": nn.Linear(20, 400),
            "to_logits": nn.Linear(400, 784),
        }
    )
    start(model, DefaultGenerator())
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for step in range(STEPS):
        x = batch(images, 128, step).flatten(1)
        hidden = model.encoder(x).relu()
        mu, log_variance = model.to_mean(hidden), model.to_log_variance(hidden)
        z = mu + (log_variance / 2).exp() * RandomScope(step).randn_like(mu)
        logits = model.to_logits(model.decoder(z).relu())
        error = F.binary_cross_entropy_with_logits(logits, x, reduction="sum")
        divergence = (mu * mu + log_variance.exp() - log_variance - 1).sum() / 2
        losses.append(descend((error + divergence) / len(x), optimizer))
    return model, losses


def dcgan(images: Tensor) -> Result:
    generator = nn.Sequential(
        nn.ConvTranspose2d(64, 64, 7), nn.GroupNorm(8, 64), nn.ReLU(),
        nn.ConvTranspose2d(64, 32, 4, 2, 1), nn.GroupNorm(8, 32), nn.ReLU(),
        nn.ConvTranspose2d(32, 1, 4, 2, 1), nn.Tanh(),
    )  # fmt: skip
    discriminator = nn.Sequential(
        nn.Conv2d(1, 32, 4, 2, 1), nn.LeakyReLU(0.2),
        nn.Conv2d(32, 64, 4, 2, 1), nn.GroupNorm(8, 64), nn.LeakyReLU(0.2),
        nn.Conv2d(64, 1, 7),
    )  # fmt: skip
    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    draws = DefaultGenerator()
    start(model, draws)
    for parameter in model.parameters():
        if parameter.dim() == 4:
            parameter.detach().copy_(draws.draw(parameter, normal=True) * 0.02)

    def loss(x: Tensor, label: float) -> Tensor:
        logits = discriminator(x)
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

    first, second = (
        torch.optim.Adam(net.parameters(), 2e-4, (0.5, 0.999)) for net in (discriminator, generator)
    )
    losses = []
    for step in range(STEPS):
        real = 2 * batch(images, 64, step) - 1
        fake = generator(RandomScope(step + 1).randn_like(torch.empty(len(real), 64, 1, 1)))
        losses.append(descend(loss(real, 1) + loss(fake.detach(), 0), first))
        losses.append(descend(loss(fake, 1), second))
    return model, losses


def lstm(rows: Tensor) -> Result:
    model = nn.ModuleDict(
        {
            "embedding": nn.Embedding(256, 64),
            "lstm": nn.LSTM(64, 256, 2),
            "head": nn.Linear(256, 256),
        }
    )
    start(model, DefaultGenerator())
    # One layer at a time, to put Lockstep's dropout mask between them.
    layers = [nn.LSTM(width, 256, batch_first=True) for width in (64, 256)]
    for index, layer in enumerate(layers):
        for name in list(layer.state_dict()):
            setattr(layer, name, getattr(model.lstm, f"{name[:-1]}{index}"))
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=2e-3), []
    for step in range(STEPS):
        text = batch(rows, 32, step)
        x = layers[0](model.embedding(text[:, :-1]))[0]
        x = layers[1](RandomScope(step).dropout("lstm.dropout", x, 0.1))[0]
        losses.append(descend(F.cross_entropy(model.head(x).mT, text[:, 1:]), optimizer, 1))
    return model, losses


def contrastive(images: Tensor) -> Result:
    model = nn.ModuleDict(
        {
            "conv1": nn.Conv2d(1, 16, 3, 2, 1),
            "conv2": nn.Conv2d(16, 32, 3, 2, 1),
            "fc": nn.Linear(32 * 7 * 7, 128),
            "head": nn.Linear(128, 64),
        }
    )
    start(model, DefaultGenerator())

    def encode_distorted(x: Tensor, random: RandomScope) -> Tensor:
        across, down = random.shared_randint(-3, 4, 2)
        x = F.pad(x, (across, -across, down, -down))
        x = torch.where(random.rand_like(x[..., :1, :1]) < 0.5, x.flip(3), x)
        x = x * (0.5 + random.rand_like(x[..., :1, :1])) + 0.1 * random.randn_like(x)
        features = model.fc(model.conv2(model.conv1(x).relu()).relu().flatten(1))
        return F.normalize(model.head(features.relu()))

    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9), []
    for step in range(STEPS):
        x, random = batch(images, 128, step), RandomScope(step)
        scores = encode_distorted(x, random) @ encode_distorted(x, random).T / 0.2
        twins = torch.arange(len(x))
        loss = (F.cross_entropy(scores, twins) + F.cross_entropy(scores.T, twins)) / 2
        losses.append(descend(loss, optimizer))
    return model, losses


def write_idx(name: str, values: Tensor) -> None:
    header = struct.pack(f">2xBB{values.dim()}I", 8, values.dim(), *values.shape)
    (FOLDER / name).write_bytes(gzip.compress(header + values.byte().numpy().tobytes(), mtime=0))


def write_images() -> Tensor:
    """Checks of several sizes and shades."""
    n, y, x = torch.meshgrid(*map(torch.arange, (130, 28, 28)), indexing="ij")
    pixels = ((x + n) // (2 + n % 7) + y // (3 + n % 5)) % 3 * (60 + n // 2)
    write_idx("train-images-idx3-ubyte.gz", pixels)
    write_idx("train-labels-idx1-ubyte.gz", torch.arange(130) % 7)
    return pixels[:, None] / 255


def write_text() -> Tensor:
    text = "".join(f"{a} times {b} is {a * b}.\n" for a in range(2, 14) for b in range(2, 14))
    kept = text.encode()[: 34 * 65]
    (FOLDER / "text.txt").write_bytes(kept)
    return torch.tensor(list(kept)).reshape(34, 65)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    images, text = write_images(), write_text()
    twins: dict[Callable[[Tensor], Result], Tensor] = {
        vae: images,
        dcgan: images,
        lstm: text,
        contrastive: images,
    }
    results = {}
    for twin, data in twins.items():
        model, losses = twin(data)
        results[f"{twin.__name__}.losses"] = torch.tensor(losses)
        for name, weight in model.state_dict().items():
            spread = weight.flatten()[:: weight.numel() // 100 + 1]
            results[f"{twin.__name__}.{name}"] = spread.clone()
    save_file(results, FOLDER / "twins.safetensors")


if __name__ == "__main__":
    main()
