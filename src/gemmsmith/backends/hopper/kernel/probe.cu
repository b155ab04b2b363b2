// Never launched. The driver says how many clusters fit on a GPU only for a given kernel.
extern "C" __global__ void probe() {}
