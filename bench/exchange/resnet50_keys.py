"""The sizes of ResNet-50's trainable tensors, for peers that exchange them without a network."""


def key_sizes() -> list[int]:
    """Element counts, in the order of the forward pass."""
    sizes: list[int] = []

    def add_convolution(inputs: int, outputs: int, side: int) -> None:
        sizes.extend([outputs * inputs * side * side, outputs, outputs])  # with its batch norm

    add_convolution(3, 64, 7)
    channels = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            add_convolution(channels, width, 1)
            add_convolution(width, width, 3)
            add_convolution(width, 4 * width, 1)
            if block == 0:
                add_convolution(channels, 4 * width, 1)
            channels = 4 * width
    return [*sizes, 1000 * channels, 1000]
