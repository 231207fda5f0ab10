// Another name for `<norma/conv.hpp>`.
#pragma once

#include <norma/conv.hpp>
