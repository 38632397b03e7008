"""Makes each process of a live vLLM server use the platform that has no kernels."""


def platform():
    return "no_kernels.NoKernels"
