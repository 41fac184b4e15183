// All of zlib that check_neon.sh's programs call, so that they need no zlib for Arm.
#include <zlib.h>

uLong crc32_z(uLong crc, const Bytef* bytes, z_size_t count) {
  crc ^= 0xFFFFFFFF;
  for (z_size_t i = 0; i < count; ++i) {
    crc ^= bytes[i];
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ ((crc & 1) != 0 ? 0xEDB88320 : 0);
  }
  return crc ^ 0xFFFFFFFF;
}
