// The macros that export a name from Norma's shared libraries, which hide every other name.
//
// `NORMA_API` marks the public API and `NORMA_INTERNAL_API` marks what may change in any release. Programs need
// neither.
#pragma once

/// Marks a function or a class of the public API, which later releases keep. A class exports its members, its vtable
/// and its type information. The mark follows `[[nodiscard]]`, `class` or `struct`.
#define NORMA_API __attribute__((visibility("default")))

/// Marks what only libnorma-distributed and Norma's tests use. Any release may change or remove such a name.
#define NORMA_INTERNAL_API __attribute__((visibility("default")))
