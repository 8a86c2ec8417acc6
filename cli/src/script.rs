//! SQL files, and their statements as the benchmark runner sees them.

use std::io::Read;
use std::path::Path;

use datafusion::arrow::compute::kernels::cast_utils::Parser;
use datafusion::arrow::datatypes::Date32Type;
use datafusion::arrow::temporal_conversions::as_date;
use datafusion::common::{Result, exec_datafusion_err, plan_datafusion_err};
use datafusion::sql::sqlparser::dialect::GenericDialect;
use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::{Token, Tokenizer, Whitespace};

const FUNCTIONS: [&str; 4] = ["bwd_decompose", "bwd_columns", "bwd_devices", "bwd_bounds"];

pub fn read(path: &Path) -> Result<String> {
    let name = path.display().to_string();
    read_from(std::fs::File::open(path).map_err(|error| exec_datafusion_err!("cannot read {name}: {error}"))?, &name)
}

pub fn read_from(source: impl Read, name: &str) -> Result<String> {
    let text = std::io::read_to_string(source).map_err(|error| exec_datafusion_err!("cannot read {name}: {error}"))?;
    let text = text.trim_start_matches('\u{FEFF}');
    Ok(if text.starts_with("#!") { format!("--{text}") } else { text.into() })
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// Timed on both sides.
    Query,
    /// Stock does not know it.
    Extension,
    /// Run once on each side.
    Other,
}

pub struct Statement {
    pub kind: Kind,
    /// The last comment line before it.
    pub name: Option<String>,
    /// The text, cut after each literal that varies.
    pieces: Vec<String>,
}

impl Statement {
    fn new(tokens: &[Token]) -> Option<Self> {
        let is_space = |token: &Token| matches!(token, Token::Whitespace(_));
        let (before, body) = tokens.split_at(tokens.iter().position(|token| !is_space(token))?);
        let name = before.iter().rev().find_map(|token| match token {
            Token::Whitespace(Whitespace::SingleLineComment { comment, .. }) => Some(comment.trim().to_owned()),
            _ => None,
        });
        let mut pieces = vec![String::new()];
        for token in body {
            let piece = pieces.last_mut()?;
            match token {
                Token::Whitespace(Whitespace::MultiLineComment(comment)) if comment.trim() == "vary" => {
                    pieces.push(String::new())
                }
                Token::Whitespace(_) if piece.ends_with(' ') => {}
                Token::Whitespace(_) => piece.push(' '),
                _ => piece.push_str(&token.to_string()),
            }
        }
        let words: Vec<_> = body.iter().filter(|token| !is_space(token)).collect();
        let is =
            |token: &Token, name: &str| matches!(token, Token::Word(word) if word.value.eq_ignore_ascii_case(name));
        let kind = match words[..] {
            _ if words
                .windows(2)
                .any(|pair| *pair[1] == Token::LParen && FUNCTIONS.iter().any(|name| is(pair[0], name))) =>
            {
                Kind::Extension
            }
            [verb, prefix, Token::Period, ..]
                if is(prefix, "bwd") && ["set", "show", "reset"].iter().any(|name| is(verb, name)) =>
            {
                Kind::Extension
            }
            [Token::Word(word), ..]
                if matches!(word.keyword, Keyword::SELECT | Keyword::WITH | Keyword::VALUES | Keyword::FROM) =>
            {
                if words.iter().any(|word| is(word, "into")) { Kind::Other } else { Kind::Query }
            }
            [verb, ..] if is(verb, "execute") => Kind::Query,
            [Token::LParen, ..] => Kind::Query,
            _ => Kind::Other,
        };
        Some(Self { kind, name, pieces })
    }

    /// The text with `repeat` added to the date or the last number before each `/* vary */`.
    pub fn text(&self, repeat: usize) -> String {
        let bump = |piece: &String| {
            if let Some((before, date)) = piece.trim_end().strip_suffix('\'').and_then(|piece| piece.rsplit_once('\''))
                && let (10, Some(days)) = (date.len(), Date32Type::parse(date))
            {
                return Some(format!("{before}'{}'", as_date::<Date32Type>(i64::from(days) + repeat as i64)?));
            }
            let end = piece.rfind(|character: char| character.is_ascii_digit())? + 1;
            let start = piece[..end].trim_end_matches(|character: char| character.is_ascii_digit()).len();
            let number = piece[start..end].parse::<u128>().ok()?.checked_add(repeat as u128)?;
            Some(format!("{}{number:0width$}{}", &piece[..start], piece[end..].trim_end(), width = end - start))
        };
        let (varied, last) = self.pieces.split_at(self.pieces.len() - 1);
        let text: String = varied
            .iter()
            .map(|piece| bump(piece).unwrap_or_else(|| piece.clone()))
            .chain(last.iter().cloned())
            .collect();
        text.trim_end().into()
    }
}

pub fn statements(sql: &str) -> Result<Vec<Statement>> {
    let tokens = Tokenizer::new(&GenericDialect, sql)
        .with_unescape(false)
        .tokenize()
        .map_err(|error| plan_datafusion_err!("{error}"))?;
    Ok(tokens.split(|token| *token == Token::SemiColon).filter_map(Statement::new).collect())
}
