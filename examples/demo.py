"""What `make demo` runs: both examples beside this file."""

import digits
import similarity

digits.main()
print()
similarity.main()
