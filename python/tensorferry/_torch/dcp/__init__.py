"""What `tensorferry.torch.dcp` is made of. DCP calls each entry of a flattened state dict an item."""
