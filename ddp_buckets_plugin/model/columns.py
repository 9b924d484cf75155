"""The array types of columnar tables."""

import numpy as np
from numpy.typing import NDArray

#: Microseconds; NaN where unknown.
Times = NDArray[np.float64]
#: Positions in another table, or small codes; ``NO_INDEX`` where there is none.
Indices = NDArray[np.int32]
#: Bytes; ``NO_SIZE`` where a total is unknown.
Sizes = NDArray[np.int64]

Flags = NDArray[np.bool_]
#: Ranks, step numbers and labels.
Numbers = NDArray[np.int64]
#: Bytes that are scaled or shared; NaN where unknown.
Amounts = NDArray[np.float64]

NO_INDEX = -1
NO_SIZE = -1
