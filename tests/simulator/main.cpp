// The real kernel source, built against the simulator's PTX wrappers. SOURCE is its file.
#include "machine.h"
#include SOURCE

template <class Argument>
const Argument* argument_of(void (*)(Argument), const void* given) { return static_cast<const Argument*>(given); }

extern "C" __attribute__((visibility("default")))
const char* simulate(const char* name, const void* given, const simulator::Launch* launch) {
  const auto* arguments = argument_of(KERNEL_NAME, given);
#if SECOND_KERNEL
  if (std::string(name) == "finish") return simulator::run([=] { SECOND_KERNEL_NAME(*arguments); }, *launch);
#endif
  return simulator::run([=] { KERNEL_NAME(*arguments); }, *launch);
}
