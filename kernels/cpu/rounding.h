#pragma once

// How ranks on unlike processors come to round alike.
namespace lockstep::kernels::cpu {

// Whether the vector code in use gives the same bits as on every other processor. Only x86's
// baseline does not, and only outside a portable::KernelScope.
bool fuses();
// Uses the baseline code outside those scopes. No kernel may be running meanwhile.
void fall_back_to_baseline();

}  // namespace lockstep::kernels::cpu
