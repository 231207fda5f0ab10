// Another name for <norma/conv.hpp>, which released programs may include.
#pragma once

#include <norma/conv.hpp>
