//! `/explain` and `/abort_request`.
