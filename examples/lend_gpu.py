"""A trainer and a generator take turns on one GPU, as they do in reinforcement learning.

The generator replays a CUDA graph, so it lives in a region, whose addresses stay.
"""

import torch

import tensorferry as ferry


def make_model() -> torch.nn.Module:
    layers = [torch.nn.Linear(1024, 1024, device="cuda", dtype=torch.bfloat16) for _ in range(8)]
    return torch.nn.Sequential(*layers)


with ferry.torch.region() as generator_memory:
    generator = make_model().requires_grad_(False)
    prompts = torch.randn(64, 1024, device="cuda", dtype=torch.bfloat16)
generator(prompts)  # cuBLAS cannot set itself up during a capture
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph, pool=generator_memory.pool):
    samples = generator(prompts)

trainer = make_model()
optimizer = torch.optim.AdamW(trainer.parameters(), fused=True)

for step in range(3):
    with ferry.park([trainer, optimizer], keep=True):
        generator_memory.resume()
        prompts.normal_()
        graph.replay()
        batch = samples.clone()  # made outside the region, so it stays
        generator_memory.park(keep=True)

    loss = (trainer(batch) - batch).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(
        f"step {step}: loss {loss:.4f}; the generator copied {generator_memory.copied_nbytes} bytes"
    )
