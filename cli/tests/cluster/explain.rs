//! `baton explain`, aborts and the logs that follow a request.
