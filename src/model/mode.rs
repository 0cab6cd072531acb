//! The execution mode, which selects the behaviour of batch norm and dropout.

#[derive(Clone, Copy, Debug)]
pub(super) enum Mode {
    Infer,
    /// `stage` selects the dropout mask's random stream.
    Train {
        dropout: f32,
        freeze_batch_norm: bool,
        stage: usize,
    },
}
