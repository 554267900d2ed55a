// The math libraries' headers. Few files need them, and they are long.
#pragma once
#include "vendor.h"

#define DISABLE_CUSPARSE_DEPRECATED // PyTorch still calls them
#define DISABLE_CUSOLVER_DEPRECATED

#include <cudnn.h>
#include <cufftXt.h>
#include <curand.h>
#include <cusolverDn.h>
#include <cusolverSp.h>
#include <cusparse.h>
