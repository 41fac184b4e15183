#pragma once

#include "lockstep/dist/os/socket.h"

struct sockaddr;

// Between socket.cpp and each system's side of it.
namespace lockstep::dist::detail {

// Without a host unless it is IPv4 or IPv6.
Address address_of(const sockaddr* raw);

// Leaves one of the system's codes as the last error.
Handle no_socket(int cause);
Handle copy_of_socket(int number);
// False if it has failed already.
bool start_connecting(const Handle& socket, const sockaddr* target, unsigned length);

}  // namespace lockstep::dist::detail
