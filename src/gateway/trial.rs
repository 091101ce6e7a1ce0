//! Finds out why a provider refuses a request, by asking with less.
//!
//! A trial's requests differ from the refused one in a known way, and their replies are closed as
//! soon as they begin. It starts from one with the same shape and none of the content. If that is
//! refused too, the memory or the form is at fault, and otherwise a piece or the size. A provider
//! that refuses even a greeting has another trouble, and nothing is changed. Any other failure ends
//! the trial.

use std::{collections::HashSet, time::Duration};

use tokio::time::{sleep, timeout};

use super::{
    exchange::Exchange,
    fault::Fault,
    reply::{Expected, Reply},
    request::{Kind, Makeup, Options, Passages, Piece, Repair, Shown, Span, Variant, up_to},
    wording::{self, Blame},
};
use crate::types::failure::ModelFailureKind;

const MAX_REQUESTS: u32 = 96;
const TIME_LIMIT: Duration = Duration::from_secs(240);
/// A provider that hasn't refused a request by then is taken to have accepted it.
const REQUEST_LIMIT: Duration = Duration::from_secs(30);
/// As many names as fit in a report.
const MAX_FOUND: usize = 16;
/// The output limits that are tried.
const LIMITS: [u64; 4] = [16_384, 8_192, 4_096, 2_048];
/// The last resort, which most of a trial's requests have.
const LOW_LIMIT: u64 = 1_024;
/// A shorter input or result is never what fills a context.
const LONG_BYTES: usize = 1_000;
/// How much of a reply has to come before a filter is taken to let it pass.
const UNFILTERED_BYTES: usize = 2_000;

/// What can be done about a refusal.
#[derive(Debug, PartialEq)]
pub(super) enum Finding {
    /// Ask again. A repair was learnt, or the refusal has passed.
    Mended,
    /// Ask again without the pieces of these names.
    Refused(Vec<String>),
    /// The older messages have to be summarised.
    TooMuchHistory,
    /// The request fails. Its fault now says what is known of the cause.
    Nothing,
}

/// Why a trial ended early: another failure, or `None` if it has used up its requests or the
/// provider contradicts itself.
type Stopped = Option<Fault>;

struct Trial<'a> {
    exchange: &'a Exchange,
    /// What the refused request was built from.
    refused: &'a Variant,
    model: String,
    makeup: Makeup,
    limit: Option<u64>,
    /// Whether it was the model or a filter that refused, which can happen late in a reply.
    is_filter: bool,
    /// Whether its requests have only those passages of memory that they name.
    varies_memory: bool,
    requests: u32,
    found: Vec<String>,
}

/// `is_of_reply` if the refusal came after the reply had begun.
pub(super) async fn examine(
    exchange: &Exchange,
    refused: &Variant,
    fault: &mut Fault,
    is_of_reply: bool,
) -> Finding {
    if fault.blame == Blame::Nothing {
        return Finding::Nothing;
    }
    let Ok(request) = exchange.build(&Variant { wants_makeup: true, ..refused.clone() }).await
    else {
        return Finding::Nothing;
    };
    let is_filter = is_of_reply
        || matches!(
            fault.failure.kind,
            ModelFailureKind::Refusal | ModelFailureKind::ContentFilter
        );
    match fault.blame {
        // A context that fills during the reply did hold the request.
        Blame::Size if is_of_reply => return Finding::TooMuchHistory,
        // Most often the new message is the cause, and the next turn goes without it anyway.
        _ if is_filter && !request.follows_failure => return Finding::Nothing,
        _ => {}
    }
    let mut trial = Trial {
        exchange,
        refused,
        model: request.model,
        makeup: request.makeup,
        limit: request.expected.output_limit,
        is_filter,
        varies_memory: false,
        requests: 0,
        found: Vec::new(),
    };
    let ended = match fault.blame {
        Blame::Size => timeout(TIME_LIMIT, trial.of_overflow(fault)).await,
        _ => timeout(TIME_LIMIT, trial.of_refusal(fault)).await,
    };
    tracing::info!(requests = trial.requests, "tried a refused request in other forms");
    match ended {
        Ok(Ok(finding)) => finding,
        _ if fault.blame == Blame::Size && trial.makeup.has_history => Finding::TooMuchHistory,
        Ok(Err(Some(other))) => {
            *fault = other;
            Finding::Nothing
        }
        _ if !trial.found.is_empty() => Finding::Refused(trial.found),
        _ => Finding::Nothing,
    }
}

impl Trial<'_> {
    async fn of_overflow(&mut self, fault: &mut Fault) -> Result<Finding, Stopped> {
        // Some servers count the output limit towards the window.
        if self.limit > Some(self.makeup.tokens / 4) && self.lower_limit().await? {
            return Ok(Finding::Mended);
        }
        let unread = self.names(|piece| piece.is_unread);
        let is_long = self.unread_bytes() >= LONG_BYTES;
        if is_long && self.makeup.has_history && self.accepts(self.last_step(&unread)).await? {
            return Ok(Finding::TooMuchHistory);
        }
        // If the instructions, the memory and the tools leave no room, no summary will make any.
        if !self.accepts(Variant { span: Span::Greeting, ..self.small() }).await? {
            return Ok(Finding::Nothing);
        }
        if is_long {
            fault.failure.kind = ModelFailureKind::InputTooLong;
            return Ok(Finding::Nothing);
        }
        Ok(self.compaction())
    }

    async fn of_refusal(&mut self, fault: &mut Fault) -> Result<Finding, Stopped> {
        if !self.accepts(self.only(&[])).await? {
            self.varies_memory = !self.makeup.memory.lines.is_empty();
            return if self.varies_memory && self.accepts(self.only(&[])).await? {
                self.of_memory().await
            } else if self.is_filter {
                self.of_signed().await
            } else {
                // Should trying tell nothing, the provider's words at least name the failure.
                if self.has_unread_picture() && wording::blames_picture(&fault.failure) {
                    fault.failure.kind = ModelFailureKind::ImageRefused;
                }
                self.of_form().await
            };
        }
        // A model that declines is not asked again in the hope of another answer.
        if !self.is_filter
            && (self.accepts(self.refused.clone()).await? || self.lower_limit().await?)
        {
            return Ok(Finding::Mended);
        }
        let unread = self.names(|piece| piece.is_unread);
        if !unread.is_empty() && !self.accepts(self.last_step(&unread)).await? {
            self.blame_unread(fault).await?;
            return Ok(Finding::Nothing);
        }

        let earlier = self.names(|piece| !piece.is_unread);
        let is_refused = !earlier.is_empty() && !self.accepts(self.only(&earlier)).await?;
        if is_refused {
            self.find_pieces(earlier).await?;
        }
        if !self.found.is_empty() {
            return Ok(Finding::Refused(std::mem::take(&mut self.found)));
        }
        if self.is_filter && !is_refused {
            return Ok(Finding::Nothing);
        }
        // No piece is refused by itself, so there are too many pictures or too much text.
        if let Some(pictures) = self.earlier_pictures() {
            let mut without = self.small();
            without.refused.push(pictures.clone());
            if self.accepts(without).await? {
                return Ok(Finding::Refused(vec![pictures]));
            }
        }
        Ok(self.compaction())
    }

    /// The request is taken without the agent's memory. As little of that is withheld as will do.
    async fn of_memory(&mut self) -> Result<Finding, Stopped> {
        let Passages { lines, paragraphs } = std::mem::take(&mut self.makeup.memory);
        let mut searched = self.find_pieces(lines).await;
        if searched.is_ok() && self.found.is_empty() {
            searched = self.find_pieces(paragraphs).await;
        }
        self.exchange.memory.lessons.learn_refused_memory(&self.model, &self.found);
        searched?;
        Ok(match std::mem::take(&mut self.found) {
            found if found.is_empty() => Finding::Nothing,
            found => Finding::Refused(found),
        })
    }

    /// Signed reasoning can't be replaced by a filler, and a filter may object to it.
    async fn of_signed(&mut self) -> Result<Finding, Stopped> {
        let Some(signatures) = self.makeup.last_signature.as_deref().map(up_to) else {
            return Ok(Finding::Nothing);
        };
        let mut without = self.only(&[]);
        without.refused.push(signatures.clone());
        let is_cause = self.accepts(without).await? && !self.accepts(self.only(&[])).await?;
        Ok(if is_cause { Finding::Refused(vec![signatures]) } else { Finding::Nothing })
    }

    /// The request is refused whatever it says.
    async fn of_form(&mut self) -> Result<Finding, Stopped> {
        let Options { of_frame, of_messages } = self.makeup.options.clone();
        let greeting = Variant { span: Span::Greeting, ..self.only(&[]) };
        let takes_greeting = self.accepts(greeting.clone()).await?;
        let needed = match takes_greeting {
            true => self.least_of(self.only(&[]), of_messages, &Options::MESSAGE_EXTRAS).await?,
            false => self.least_of(greeting, of_frame, &Options::FRAME_EXTRAS).await?,
        };
        let Some(mut needed) = needed else {
            let is_history = takes_greeting && self.accepts(self.last_step(&[])).await?;
            return Ok(if is_history { self.compaction() } else { Finding::Nothing });
        };
        let signatures = needed.extract_if(.., |repair| *repair == Repair::NoSignatures).count();
        self.exchange.memory.lessons.learn(&self.model, needed);
        Ok(match &self.makeup.last_signature {
            Some(last) if signatures > 0 => Finding::Refused(vec![up_to(last)]),
            _ => Finding::Mended,
        })
    }

    /// The fewest repairs with which the provider takes `request`. `None` if all of them don't do.
    async fn least_of(
        &mut self,
        request: Variant,
        repairs: Vec<Repair>,
        extras: &[Repair],
    ) -> Result<Option<Vec<Repair>>, Stopped> {
        let with = |needed: &[Repair], more: &[Repair]| Variant {
            repairs: [&request.repairs, needed, more].concat(),
            ..request.clone()
        };
        let mut extras = extras.iter();
        let mut open = repairs.clone();
        while !self.accepts(with(&open, &[])).await? {
            let Some(extra) = extras.next() else { return Ok(None) };
            open = [extra].into_iter().chain(&repairs).cloned().collect();
        }
        // The shortest start of the open ones that will do ends in one that is needed.
        let mut needed = Vec::new();
        while !open.is_empty() && !self.accepts(with(&needed, &[])).await? {
            let mut too_few = 0;
            while too_few + 1 < open.len() {
                let middle = usize::midpoint(too_few, open.len());
                match self.accepts(with(&needed, open.get(..middle).unwrap_or_default())).await? {
                    true => open.truncate(middle),
                    false => too_few = middle,
                }
            }
            needed.extend(open.pop());
        }
        // As above: the refusal has to be there still, or it passed while the trial went on.
        let has_passed = !needed.is_empty() && self.accepts(request.clone()).await?;
        Ok(Some(if has_passed { Vec::new() } else { needed }))
    }

    /// Learns the highest output limit with which the provider takes the request, if there is one.
    async fn lower_limit(&mut self) -> Result<bool, Stopped> {
        if self.limit <= Some(LOW_LIMIT) || !self.accepts(self.small()).await? {
            return Ok(false);
        }
        let limit = self.highest_limit(Span::All).await?;
        let mut lessons = vec![Repair::Limit { from_tokens: self.makeup.tokens / 20 * 19, limit }];
        // Shorter prompts are held only to what a greeting is.
        if !self.accepts(Variant { span: Span::Greeting, ..self.refused.clone() }).await? {
            let limit = self.highest_limit(Span::Greeting).await?;
            lessons.push(Repair::Limit { from_tokens: 0, limit });
        }
        self.exchange.memory.lessons.learn(&self.model, lessons);
        Ok(true)
    }

    async fn highest_limit(&mut self, span: Span) -> Result<u64, Stopped> {
        for limit in LIMITS {
            if Some(limit) < self.limit
                && self.accepts(Variant { span, ..self.limited(limit) }).await?
            {
                return Ok(limit);
            }
        }
        Ok(LOW_LIMIT)
    }

    /// Says what is wrong with the input or the results, which are refused with no history.
    async fn blame_unread(&mut self, fault: &mut Fault) -> Result<(), Stopped> {
        let texts = self.names(|piece| piece.is_unread && piece.kind != Kind::Picture);
        if self.has_unread_picture() && self.accepts(self.last_step(&texts)).await? {
            fault.failure.kind = ModelFailureKind::ImageRefused;
        } else if !self.is_filter && self.unread_bytes() >= LONG_BYTES {
            let texts: HashSet<_> = texts.into_iter().collect();
            let part = |shown| Variant { shown, ..self.last_step(&[]) };
            let (start, end) = (part(Shown::Starts(texts.clone())), part(Shown::Ends(texts)));
            if self.accepts(start).await? && self.accepts(end).await? {
                fault.failure.kind = ModelFailureKind::InputTooLong;
            }
        }
        Ok(())
    }

    /// Finds those of the pieces that are refused by themselves. Together they are.
    async fn find_pieces(&mut self, mut open: Vec<String>) -> Result<(), Stopped> {
        let pictures = self.names(|piece| !piece.is_unread && piece.kind == Kind::Picture);
        while self.found.len() < MAX_FOUND {
            let mut suspects = open.as_slice();
            while suspects.len() > 1 {
                let (older, newer) = suspects.split_at(suspects.len() / 2);
                suspects = if self.accepts(self.only(newer)).await? { older } else { newer };
            }
            let [suspect] = suspects else { break };
            if self.accepts(self.only(suspects)).await? {
                break;
            }
            // A provider that has begun to refuse everything would have any piece blamed.
            if !self.accepts(self.only(&[])).await? || self.accepts(self.only(suspects)).await? {
                return Err(None);
            }
            let suspect = suspect.clone();
            open.retain(|name| *name != suspect);
            // A second picture is a sign that the model takes none.
            if pictures.contains(&suspect) && self.found.iter().any(|it| pictures.contains(it)) {
                open.retain(|name| !pictures.contains(name));
                self.found.extend(self.earlier_pictures());
            } else {
                self.found.push(suspect);
            }
            if open.is_empty() || self.accepts(self.only(&open)).await? {
                break;
            }
        }
        Ok(())
    }

    fn compaction(&self) -> Finding {
        if self.makeup.has_history { Finding::TooMuchHistory } else { Finding::Nothing }
    }

    fn names(&self, is_wanted: impl Fn(&Piece) -> bool) -> Vec<String> {
        let mut seen = HashSet::new();
        let wanted = self.makeup.pieces.iter().filter(|it| is_wanted(it) && seen.insert(&it.name));
        wanted.map(|piece| piece.name.clone()).collect()
    }

    fn unread_bytes(&self) -> usize {
        self.makeup.pieces.iter().filter(|piece| piece.is_unread).map(|piece| piece.bytes).sum()
    }

    fn has_unread_picture(&self) -> bool {
        self.makeup.pieces.iter().any(|piece| piece.is_unread && piece.kind == Kind::Picture)
    }

    /// The name for all pictures that the model has read.
    fn earlier_pictures(&self) -> Option<String> {
        let last = self.makeup.pieces.iter().rfind(|it| !it.is_unread && it.kind == Kind::Picture);
        last.map(|last| up_to(&last.name))
    }

    fn limited(&self, limit: u64) -> Variant {
        let mut variant = self.refused.clone();
        variant.repairs.push(Repair::Limit { from_tokens: 0, limit });
        variant
    }

    fn small(&self) -> Variant {
        self.limited(LOW_LIMIT)
    }

    fn only(&self, names: &[String]) -> Variant {
        let shown = Shown::Only(names.iter().cloned().collect());
        Variant { shown, varies_memory: self.varies_memory, ..self.small() }
    }

    fn last_step(&self, names: &[String]) -> Variant {
        Variant { span: Span::LastStep, ..self.only(names) }
    }

    async fn accepts(&mut self, variant: Variant) -> Result<bool, Stopped> {
        let request = self.exchange.build(&variant).await?;
        let tried = async || {
            let mut response = self.exchange.send(&request, Some(variant.span)).await?;
            let mut reply = Reply::new(self.exchange.original.format, Expected::default());
            let is_enough = |reply: &Reply| match self.is_filter {
                true => reply.text().len() > UNFILTERED_BYTES,
                false => reply.is_under_way(),
            };
            while !is_enough(&reply) {
                let Ok(Some(chunk)) = response.chunk().await else { return reply.finish() };
                if let Some(ended) = reply.push(chunk) {
                    return ended;
                }
            }
            Ok(())
        };
        while self.requests < MAX_REQUESTS {
            self.requests += 1;
            match timeout(REQUEST_LIMIT, tried()).await {
                Ok(Ok(())) | Err(_) => return Ok(true),
                Ok(Err(fault)) if fault.blame != Blame::Nothing => return Ok(false),
                // A trial can use up a rate limit by itself.
                Ok(Err(fault)) => {
                    let wait = fault.failure.retry_after.filter(|wait| *wait <= 2 * REQUEST_LIMIT);
                    sleep(wait.ok_or(fault)?).await;
                }
            }
        }
        Err(None)
    }
}
