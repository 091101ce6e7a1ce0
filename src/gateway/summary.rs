//! Gets a compaction a summary that is whole and not blank, or fails it.
//!
//! Letta takes any reply at all for a summary, and cuts the middle out of a transcript that is too
//! long. So it hears nothing until there is a good one. A long transcript is summarised in parts,
//! each with the summary of those before it.

use tokio::time::timeout;

use super::{
    exchange::{Exchange, SILENCE_LIMIT, silent},
    fault::Fault,
    reply::{self, Reply},
    request::{Part, Repaired, Summary, Variant},
    trial::{self, Finding},
    upstream::keys_in,
};
use crate::{
    letta::protocol::mark::{Compaction, Nature, SummaryMark},
    types::{event::Usage, failure::ModelFailureKind},
};

const MAX_REQUESTS: usize = 64;
/// How often one part is asked for whose summary is blank, cut or broken off.
const TRIES: u32 = 3;
/// An input of more parts than this is not summarised to its end.
const GIANT: usize = 4;
const MAX_OUTPUT: u64 = 16_384;

/// Returns the whole stream for Letta.
pub(super) async fn answer(exchange: Exchange, wanted: Summary) -> Vec<u8> {
    let ticket = exchange.memory.tickets.get(wanted.ticket.as_deref());
    if let Some((turn, input)) = wanted.last_input.clone().zip(wanted.input.clone()) {
        ticket.keep_input(turn, input);
    }
    let follows_answer = ticket.has_just_answered();
    let (format, mut usage) = (exchange.original.format, Usage::default());
    match summarise(&exchange, &wanted, &mut usage).await {
        Ok(summary) => {
            let mark = SummaryMark { usage, last_input: wanted.last_input };
            reply::of_text(format, &(summary + &mark.text()))
        }
        Err(mut fault) => {
            fault.usage = (usage.steps > 0).then(|| Box::new(usage));
            fault.compaction = Some(Compaction { follows_answer });
            reply::error_event(format, &fault.into_text(&keys_in(&exchange.target.headers)))
        }
    }
}

async fn summarise(
    exchange: &Exchange,
    wanted: &Summary,
    usage: &mut Usage,
) -> Result<String, Fault> {
    let mut part = Part { pieces: 0..wanted.pieces, ..Part::default() };
    let (mut refused, mut tries) = (Vec::new(), 0);
    for _ in 0..MAX_REQUESTS {
        let variant =
            Variant { part: Some(part.clone()), refused: refused.clone(), ..Variant::default() };
        let mut request = exchange.build(&variant).await?;
        let (start, size) = (part.pieces.start, part.pieces.len());
        let (mut fault, has_begun) = match generate(exchange, &variant, &mut request, usage).await {
            Ok(summary) if part.pieces.end >= wanted.pieces => return Ok(summary),
            // No model has read so long an input. It is yet to be asked with all of it, and will refuse.
            Ok(summary) if start >= wanted.input_start && wanted.pieces - start > GIANT * size => {
                return Ok(summary);
            }
            Ok(summary) => {
                let next = part.pieces.end;
                (part.pieces, part.so_far) = (next..wanted.pieces.min(next + size), summary);
                tries = 0;
                continue;
            }
            Err(failed) => failed,
        };
        if has_begun
            && (fault.nature != Nature::Lasting
                || fault.failure.kind == ModelFailureKind::OutputLimit)
        {
            tries += 1;
            if tries == TRIES {
                return Err(fault);
            }
            // Reasoning can use up a limit that would do for the summary itself.
            let limit = request.expected.output_limit.unwrap_or(0);
            part.least_output = Some(limit.saturating_mul(4).min(MAX_OUTPUT));
            continue;
        }
        match trial::examine(exchange, &variant, &mut fault, false).await {
            Finding::Mended => {}
            Finding::Refused(names) => refused.extend(names),
            Finding::TooMuchHistory if size > 1 => part.pieces.end = start + size.div_ceil(2),
            Finding::TooMuchHistory | Finding::Nothing => return Err(fault),
        }
    }
    Err(Fault::lasting(format!("no summary came of {MAX_REQUESTS} requests")))
}

/// An error also says whether the provider had taken the request.
async fn generate(
    exchange: &Exchange,
    variant: &Variant,
    request: &mut Repaired,
    usage: &mut Usage,
) -> Result<String, (Fault, bool)> {
    let mut response = exchange.ask(variant, request).await.map_err(|fault| (fault, false))?;
    let mut reply = Reply::new(exchange.original.format, request.expected.clone());
    let ended = loop {
        match timeout(SILENCE_LIMIT, response.chunk()).await {
            Ok(Ok(Some(chunk))) => match reply.push(chunk) {
                Some(ended) => break ended,
                None => drop(reply.take_output()),
            },
            Ok(_) => break reply.finish(),
            Err(_) => break Err(silent()),
        }
    };
    *usage += reply.usage().unwrap_or_default();
    let fault = match ended {
        Err(fault) => fault,
        Ok(()) if !reply.is_whole() => {
            let message = "the summary was cut at the output limit, so the history stays";
            Fault::new(ModelFailureKind::OutputLimit, Nature::Lasting, message)
        }
        Ok(()) if reply.text().trim().is_empty() => {
            let message = "the summary is blank, so the history stays";
            Fault::new(ModelFailureKind::EmptyReply, Nature::Passing, message)
        }
        Ok(()) => return Ok(reply.text().trim().to_owned()),
    };
    Err((fault, true))
}
