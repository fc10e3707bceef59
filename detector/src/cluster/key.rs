//! How the cluster key vouches for questions and answers.
//!
//! An answer's signature covers the whole question with its fresh nonce, so it fits no other question. Nothing is
//! parsed before its signature has been checked.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use hmac::{Hmac, KeyInit, Mac};
use hyper::header::HeaderValue;
use serde::Serialize;
use sha2::Sha256;

use super::wire::{Answer, NodeAnswer, QUESTION_PATH, Question};

const KEY_BYTES: std::ops::RangeInclusive<usize> = 32..=4096;

#[derive(Clone)]
pub struct ClusterKey(Hmac<Sha256>);

impl ClusterKey {
    pub fn read(path: &Path) -> Result<Self> {
        let read = || {
            let file = File::open(path)?;
            let status = file.metadata()?;
            ensure!(
                status.uid() == 0 && status.mode() & 0o077 == 0,
                "others can read it: run chown root and chmod 600 on it"
            );
            let mut bytes = Vec::new();
            file.take(*KEY_BYTES.end() as u64 + 1).read_to_end(&mut bytes)?;
            Self::new(&bytes)
        };
        read().with_context(|| format!("cannot use the cluster key {}", path.display()))
    }

    pub fn new(bytes: &[u8]) -> Result<Self> {
        ensure!(
            KEY_BYTES.contains(&bytes.len()),
            "it must hold 32 to 4096 bytes: make one with `head -c 32 /dev/urandom`"
        );
        Ok(Self(Hmac::new_from_slice(bytes)?))
    }

    fn mac(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.0.clone();
        for part in [QUESTION_PATH.as_bytes()].iter().chain(parts) {
            mac.update(&(part.len() as u64).to_be_bytes());
            mac.update(part);
        }
        mac
    }

    fn seal(&self, context: &[&[u8]], message: &impl Serialize) -> (Vec<u8>, HeaderValue) {
        let body = serde_json::to_vec(message).expect("messages hold only text and numbers");
        let signature = hex::encode(self.mac(&[context, &[&body]].concat()).finalize().into_bytes());
        (body, signature.try_into().expect("hex is fit for a header"))
    }

    fn vouches_for(&self, parts: &[&[u8]], signature: Option<&HeaderValue>) -> bool {
        signature
            .and_then(|it| hex::decode(it.as_bytes()).ok())
            .is_some_and(|it| self.mac(parts).verify_slice(&it).is_ok())
    }

    pub fn seal_question(&self, question: &Question) -> (Vec<u8>, HeaderValue) {
        self.seal(&[b"question"], question)
    }

    /// `None` if the signature is wrong.
    pub fn open_question(&self, body: &[u8], signature: Option<&HeaderValue>) -> Option<serde_json::Result<Question>> {
        self.vouches_for(&[b"question", body], signature).then(|| serde_json::from_slice(body))
    }

    pub fn seal_answer(&self, question: &[u8], answer: &impl Serialize) -> (Vec<u8>, HeaderValue) {
        self.seal(&[b"answer", question], answer)
    }

    pub fn open_answer(
        &self,
        question: &[u8],
        node: &str,
        body: &[u8],
        signature: Option<&HeaderValue>,
    ) -> Result<Answer> {
        ensure!(
            self.vouches_for(&[b"answer", question, body], signature),
            "its answer is not signed for this question"
        );
        let answer: NodeAnswer = serde_json::from_slice(body).context("its answer is malformed")?;
        // Otherwise a silent node could be made to answer for a busy one.
        ensure!(answer.node == node, "{} answered in its place: set cluster.node or cluster.addresses", answer.node);
        Ok(answer.answer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_nodes_answer_to_this_question_is_accepted() {
        let (key, wrong_key) = (ClusterKey::new(&[1; 32]).unwrap(), ClusterKey::new(&[2; 32]).unwrap());
        let ask = || key.seal_question(&Question::new(Default::default(), "n2"));
        let ((question, question_signature), (earlier_question, _)) = (ask(), ask());
        let answer_of = |node: &str| NodeAnswer { node: node.into(), answer: Answer::Signalled(3) };
        let answer = answer_of("n2");
        let open =
            |(body, signature): (Vec<u8>, HeaderValue)| key.open_answer(&question, "n2", &body, Some(&signature));

        assert!(matches!(open(key.seal_answer(&question, &answer)), Ok(Answer::Signalled(3))));
        let (mut altered, signature) = key.seal_answer(&question, &answer);
        altered.push(b' ');
        let rejected = [
            ("forged", wrong_key.seal_answer(&question, &answer)),
            ("replayed", key.seal_answer(&earlier_question, &answer)),
            ("another node's", key.seal_answer(&question, &answer_of("n3"))),
            ("altered", (altered, signature)),
            ("malformed", key.seal(&[b"answer", &question], &"text")),
            ("reflected", (question.clone(), question_signature.clone())),
        ];
        for (kind, sealed) in rejected {
            assert!(open(sealed).is_err(), "{kind}");
        }
        assert!(key.open_question(&question, Some(&question_signature)).is_some_and(|it| it.is_ok()));
        assert!(wrong_key.open_question(&question, Some(&question_signature)).is_none());
        assert!(key.open_question(&question, None).is_none());
    }
}
