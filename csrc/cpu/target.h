// Compiles the functions between the two macros for an instruction set, with no per-file flags.
#pragma once

#define HX_PRAGMA(text) _Pragma(#text)

#ifdef __clang__
#define HX_BEGIN_TARGET(features) \
  HX_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define HX_END_TARGET() HX_PRAGMA(clang attribute pop)
#else
#define HX_BEGIN_TARGET(features) HX_PRAGMA(GCC push_options) HX_PRAGMA(GCC target(features))
#define HX_END_TARGET() HX_PRAGMA(GCC pop_options)
#endif
